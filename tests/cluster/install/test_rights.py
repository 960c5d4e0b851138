"""What the chart lets its accounts do, and what its admission policies refuse. No pod runs here."""

import json

import pytest

from hack.cluster.sandbox import CommandError
from hack.cluster.waiting import wait_until

pytestmark = pytest.mark.cluster

AGENT = "system:serviceaccount:fairslice:fairslice-agent"
CONTROLLER = "system:serviceaccount:fairslice:fairslice-controller"
GUARDED = ["fairslice.io/plan", "fairslice.io/promise", "fairslice.io/granted"]


def permissions(kubectl, account):
    """What the API server says that the account may do, beyond what any may: verbs by resource."""
    spec = {"namespace": kubectl.namespace}
    review = json.dumps(
        {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview", "spec": spec}
    )
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"

    def rules(user):
        answer = kubectl("create", f"--as={user}", f"--raw={path}", "--filename=-", stdin=review)
        return json.loads(answer)["status"]["resourceRules"]

    anyones, verbs = rules("system:serviceaccount:fairslice:default"), {}
    for rule in rules(account):
        if rule not in anyones:
            for resource in rule["resources"]:
                for name in rule.get("resourceNames", [""]):
                    verbs.setdefault(f"{resource} {name}".strip(), set()).update(rule["verbs"])
    return verbs


@pytest.mark.parametrize("namespace", ["fairslice", "default"])
def test_the_agent_may_read_and_evict_pods_and_write_events_nodes_and_its_reports(control_plane, namespace):
    assert permissions(control_plane.kubectl.within(namespace), AGENT) == {
        "pods": {"list", "watch"},
        "pods/eviction": {"create"},
        "events": {"create"},
        "nodes": {"get", "list", "watch", "patch"},
        "gpunodes": {"get", "create", "patch", "update"},
        "gpupods": {"create", "patch"},
        "resourceslices": {"list", "watch", "create", "update", "delete"},
        "resourceclaims": {"get"},
    }


def test_the_controller_reaches_no_secret_or_webhook_but_its_own(control_plane):
    def sensitive(namespace):
        allowed = permissions(control_plane.kubectl.within(namespace), CONTROLLER)
        assert not [resource for resource, verbs in allowed.items() if "*" in {resource, *verbs}]
        return {
            each for each in allowed if any(word in each for word in ("secret", "webhook", "role", "exec"))
        }

    webhooks = {f"{kind}webhookconfigurations fairslice" for kind in ("mutating", "validating")}
    assert sensitive("default") == webhooks
    assert sensitive("fairslice") == {*webhooks, "secrets fairslice-webhook"}


@pytest.fixture(scope="module")
def as_agent(control_plane):
    """kubectl with the token of an agent's pod on the node `own`. There is a node `other` too."""
    kubectl = control_plane.kubectl
    for name in ("own", "other"):
        metadata = {"name": name, "labels": {"zone": "a"}, "annotations": {"note": "kept"}}
        kubectl.apply({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
    spec = json.dumps({"spec": {"nodeName": "own", "serviceAccountName": "fairslice-agent"}})
    kubectl("run", "agent", "--image=none", f"--overrides={spec}")
    token = kubectl(
        "create", "token", "fairslice-agent", "--bound-object-kind=Pod", "--bound-object-name=agent"
    )
    yield lambda *words, stdin="": kubectl(*words, f"--token={token.strip()}", stdin=stdin)
    kubectl("delete", "pod/agent", "node/own", "node/other", "--force")


def patch_node(run, name, change):
    run("patch", "node", name, "--type=merge", f"--patch={json.dumps(change)}", "--dry-run=server")


OURS = {"metadata": {"labels": {"nvidia.com/gpu.count": "2"}, "annotations": {"fairslice.io/labels": "{}"}}}


def test_an_agent_may_label_its_own_node_and_no_other(as_agent):
    patch_node(as_agent, "own", OURS)
    with pytest.raises(CommandError, match="only about its own node"):
        patch_node(as_agent, "other", OURS)


@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"labels": {"new": "x"}}},
        {"metadata": {"labels": {"zone": "b"}}},
        {"metadata": {"labels": {"zone": None}}},
        {"metadata": {"annotations": {"note": None}}},
        {"metadata": {"finalizers": ["example.com/hold"]}},
        {"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "1"}]}},
        {"spec": {"unschedulable": True}},
    ],
    ids=json.dumps,
)
def test_an_agent_may_change_nothing_else_on_its_node(as_agent, change):
    with pytest.raises(CommandError, match="may change only the labels"):
        patch_node(as_agent, "own", change)


def test_an_agent_may_write_its_own_gpunode_and_no_other(control_plane, as_agent):
    def report(name):
        return {"apiVersion": "fairslice.io/v1alpha1", "kind": "GPUNode", "metadata": {"name": name}}

    def may_create(name):
        as_agent(
            "create", "--validate=false", "--dry-run=server", "--filename=-", stdin=json.dumps(report(name))
        )

    may_create("own")
    with pytest.raises(CommandError, match="only about its own node"):
        may_create("other")
    control_plane.kubectl.apply(report("other"))
    with pytest.raises(CommandError, match="only about its own node"):
        as_agent("label", "gpunode", "other", "a=b")
    control_plane.kubectl("delete", "gpunode", "other")


def test_an_agent_may_write_the_gpupods_of_its_own_node_and_take_over_no_other(control_plane, as_agent):
    def write(run, name, node, verb):
        status = {"node": node, "podUid": "1", "reportedAt": "2030-01-01T00:00:00Z"}
        body = {"apiVersion": "fairslice.io/v1alpha1", "kind": "GPUPod", "metadata": {"name": name}}
        text, options = json.dumps(body | {"status": status}), ["--validate=false", "--filename=-"]
        run(
            *(["create"] if verb == "create" else ["apply", "--server-side", "--force-conflicts"]),
            *options,
            stdin=text,
        )

    write(control_plane.kubectl, "theirs", "other", "create")
    write(as_agent, "ours", "own", "create")
    write(as_agent, "ours", "own", "patch")
    for refused in (("new", "other", "create"), ("ours", "other", "patch"), ("theirs", "own", "patch")):
        with pytest.raises(CommandError, match="only about its own node"):
            write(as_agent, *refused)
    control_plane.kubectl("delete", "gpupods", "--all")


def test_an_agents_token_that_names_no_node_may_write_to_none(control_plane, as_agent):
    with pytest.raises(CommandError, match="only about its own node"):
        patch_node(lambda *words: control_plane.kubectl(*words, f"--as={AGENT}"), "own", OURS)


@pytest.fixture(scope="module")
def pods(control_plane):
    """A namespace with the pods `plain`, and `planned`, to which the controller gave both annotations."""
    kubectl = control_plane.kubectl.within("guarded")
    kubectl("create", "namespace", "guarded")
    wait_until("it has its account", lambda: kubectl.list("serviceaccounts"))
    for name in ("plain", "planned"):
        kubectl("run", name, "--image=none", '--overrides={"spec": {"schedulerName": "none"}}')
    kubectl("annotate", f"--as={CONTROLLER}", "pod", "planned", *(f"{key}=real" for key in GUARDED))
    yield kubectl
    kubectl("delete", "pods", "--all")


def annotate(kubectl, pod, key, value, *options):
    change = json.dumps({"metadata": {"annotations": {key: value}}})
    kubectl("patch", "pod", pod, f"--patch={change}", "--dry-run=server", *options)


def bind(kubectl, path, key, *options):
    metadata = {"name": "plain", "annotations": {key: "x"}}
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": "any"}}
    url = f"/api/v1/namespaces/guarded/{path}?dryRun=All"
    kubectl("create", f"--raw={url}", "--filename=-", *options, stdin=json.dumps(binding))


WRITES = {
    "create": lambda kubectl, key: kubectl(
        "run", "new", "--image=none", f"--annotations={key}=x", "--dry-run=server"
    ),
    "add": lambda kubectl, key: annotate(kubectl, "plain", key, "x"),
    "change": lambda kubectl, key: annotate(kubectl, "planned", key, "x"),
    "remove": lambda kubectl, key: annotate(kubectl, "planned", key, None),
    "add with a status": lambda kubectl, key: annotate(kubectl, "plain", key, "x", "--subresource=status"),
    "add by pods/binding": lambda kubectl, key: bind(kubectl, "pods/plain/binding", key),
    "add by bindings": lambda kubectl, key: bind(kubectl, "bindings", key),
}


@pytest.mark.parametrize("write", WRITES)
def test_even_an_administrator_may_write_any_annotation_but_a_plan_or_a_promise(pods, write):
    WRITES[write](pods, "fairslice.io/time-limit")
    for key in GUARDED:
        with pytest.raises(CommandError, match=f"only fairslice's controller may write the annotation {key}"):
            WRITES[write](pods, key)


def test_the_controller_may_bind_a_pod_with_its_plan(pods):
    bind(pods, "pods/plain/binding", "fairslice.io/plan", f"--as={CONTROLLER}")
