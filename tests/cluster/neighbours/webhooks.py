"""Other systems' mutating webhooks, served by a process of their own. Each changes a pod as its model
does."""

import base64
import copy
import json
import ssl
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT = 9843


def linkerd(pod):
    """Puts its proxy first, so that the others start after it. Here the proxy's image is the user's own."""
    spec, first = pod["spec"], pod["spec"]["containers"][0]
    if first["name"] != "linkerd-proxy":
        proxy = {key: first[key] for key in ("image", "securityContext") if key in first}
        proxy["ports"] = [{"name": "linkerd-proxy", "containerPort": 4143}]
        spec["containers"].insert(0, {"name": "linkerd-proxy", "command": ["sleep", "infinity"], **proxy})


def datadog(pod):
    """An init container writes a list of libraries, and every container mounts that by a subPath."""
    spec, first = pod["spec"], pod["spec"]["containers"][0]
    if any(volume["name"] == "tracer" for volume in spec.get("volumes", [])):
        return
    folder = {"name": "tracer", "mountPath": "/opt/tracer"}
    for container in spec["containers"]:
        preload = {"name": "tracer", "mountPath": "/etc/ld.so.preload", "subPath": "list", "readOnly": True}
        container["volumeMounts"] = [*container.get("volumeMounts", []), folder, preload]
    script = "cd /opt/tracer && cp /usr/lib/*/libBrokenLocale.so.1 tracer.so && printf $PWD/tracer.so >list"
    setup = {key: first[key] for key in ("image", "securityContext") if key in first}
    setup |= {"name": "tracer-setup", "command": ["sh", "-c", script], "volumeMounts": [folder]}
    spec["initContainers"] = [setup, *spec.get("initContainers", [])]
    spec["volumes"] = [*spec.get("volumes", []), {"name": "tracer", "emptyDir": {}}]


def kyverno(pod):
    """A policy that gives a GPU to pods with a certain label."""
    resources = pod["spec"]["containers"][0].setdefault("resources", {})
    if key := pod["metadata"].get("annotations", {}).get("example.com/add"):
        resources["limits"] = resources["requests"] = {key: "4Gi" if key.endswith("memory") else "16"}


# They run in the order of these names, so the tracer's is called before fairslice's and the others after.
NAMES = {
    "datadog-webhook": datadog,
    "kyverno-resource-mutating-webhook-cfg": kyverno,
    "linkerd-proxy-injector": linkerd,
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
        pod = copy.deepcopy(asked["object"])
        NAMES[self.path.partition("?")[0][1:]](pod)
        patch = json.dumps([{"op": "replace", "path": "/spec", "value": pod["spec"]}]).encode()
        answer = {
            "uid": asked["uid"],
            "allowed": True,
            "patchType": "JSONPatch",
            "patch": base64.b64encode(patch).decode(),
        }
        body = json.dumps(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": answer}
        )
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


@contextmanager
def serving(sandbox, kubectl):
    """Each is called for the pods that have a label `with-` and the first word of its name."""
    from fairslice.controller.certificates import make_pair
    from hack.cluster.sandbox import CommandError
    from hack.cluster.waiting import wait_until

    pair = make_pair("localhost", datetime.now(UTC))
    server = sandbox.start(
        sys.executable, __file__, sandbox.write("/run/neighbours.pem", pair.decode()), name="neighbours"
    )
    for name in NAMES:
        webhook = {
            "name": "pods.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {
                "url": f"https://localhost:{PORT}/{name}",
                "caBundle": base64.b64encode(pair).decode(),
            },
            "objectSelector": {"matchLabels": labels(name.partition("-")[0])},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
            ],
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        kubectl.apply({**kind, "metadata": {"name": name}, "webhooks": [webhook]})

    def are_called():
        trial = [
            "run",
            "trial",
            "--image=none",
            "--labels=with-linkerd=true",
            "--dry-run=server",
            "--output=json",
        ]
        try:
            return "linkerd-proxy" in kubectl.within("default")(*trial)
        except CommandError:
            return False

    try:
        wait_until("the other webhooks are called", are_called)
        yield
    finally:
        kubectl("delete", "mutatingwebhookconfiguration", *NAMES)
        server.stop()


def labels(*systems):
    return {f"with-{system}": "true" for system in systems}


if __name__ == "__main__":
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[1])
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
