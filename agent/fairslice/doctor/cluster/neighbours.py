"""Other software in the cluster that needs a setting, of its own or of ours."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fairslice.controller.config import DEFAULTS
from fairslice.core.ecosystem import nvidia
from fairslice.core.ecosystem.priorities import OURS_FOR
from fairslice.core.openstack.entitlements import OWN_LIMITS, project_of
from fairslice.core.pool_specs import quotas
from fairslice.core.pool_specs.policy import UNLIMITED
from fairslice.core.pool_specs.stored import read_stored
from fairslice.core.pools.model import NON_PREEMPTIBLE_PRIORITY
from fairslice.core.requests.fields import spelt
from fairslice.core.requests.request import GPU_POD, RESOURCE
from fairslice.doctor.cluster.installation import Installation
from fairslice.doctor.report import Finding, Verdict
from fairslice.kube.api import POOLS, Api, ApiError, Object
from fairslice.kube.own_node import GPU_NODES
from fairslice.kube.related import PRIORITY_CLASSES

_COLLECTIONS = {
    "deployments": "/apis/apps/v1/deployments",
    "daemonsets": "/apis/apps/v1/daemonsets",
    "statefulsets": "/apis/apps/v1/statefulsets",
    "webhooks": "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
    "resourcequotas": "/api/v1/resourcequotas",
    "limitranges": "/api/v1/limitranges",
    "networkpolicies": "/apis/networking.k8s.io/v1/networkpolicies",
    "clusterpolicies": "/apis/nvidia.com/v1/clusterpolicies",
    "nodepools": "/apis/karpenter.sh/v1/nodepools",
    "nodeoverlays": "/apis/karpenter.sh/v1alpha1/nodeoverlays",
    "priorityclasses": PRIORITY_CLASSES,
    "gpunodes": GPU_NODES,
    "pools": POOLS,
}
_SCRAPERS = (
    "prometheus",
    "vmagent",
    "alloy",
    "opentelemetry-collector",
    "opentelemetry-collector-contrib",
    "datadog/agent",
    "datadoghq/agent",
)
_TRACERS, _POLICY_ENGINES = ("datadog", "dynatrace"), ("kyverno", "gatekeeper")


async def check(api: Api, installation: Installation) -> list[Finding]:
    objects, hidden = dict[str, list[Object]](), []
    for name, path in _COLLECTIONS.items():
        try:
            objects[name] = await api.items(path)
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            objects[name] = []
            hidden += [name] * (error.status == 403)
    findings = list(Neighbours(installation, objects).findings())
    if hidden:
        findings.append(Finding("neighbours", Verdict.SKIP, f"You may not list {', '.join(hidden)}."))
    return findings or [
        Finding("neighbours", Verdict.PASS, "No other software was found that needs a setting.")
    ]


@dataclass(frozen=True)
class Neighbours:
    installation: Installation
    objects: Mapping[str, list[Object]]

    def findings(self) -> Iterator[Finding]:
        yield from (*self._operator(), *self._scrapers(), *self._webhooks())
        if self.installation.mode == "controller":
            yield from (*self._quotas(), *self._schedulers(), *self._autoscalers(), *self._pools())
            yield from (*self._priorities(), *self._lapsed_quotas())

    def _running(self, *programs: str) -> Iterator[tuple[str, str]]:
        """The namespace and name of each workload that has an image with one of these names."""
        for each in self.objects["deployments"] + self.objects["daemonsets"] + self.objects["statefulsets"]:
            images = [
                container.get("image", "") for container in each["spec"]["template"]["spec"]["containers"]
            ]
            if any(
                re.sub(r"(:[^/]*)?(@.*)?$", "", "/" + image).endswith("/" + name)
                for image in images
                for name in programs
            ):
                yield each["metadata"]["namespace"], each["metadata"]["name"]

    def _operator(self) -> Iterator[Finding]:
        for policy in self.objects["clusterpolicies"] if self.installation.mode != "kai" else ():
            if policy["spec"].get("devicePlugin", {}).get("enabled", True):
                summary = "The GPU Operator runs its own device plugin, and fairslice leaves it the GPUs."
                fix = (
                    "Set its devicePlugin.enabled=false, or label our nodes "
                    "nvidia.com/gpu.deploy.device-plugin=false."
                )
                yield Finding("gpu-operator", Verdict.WARN, summary, fix=fix)

    def _scrapers(self) -> Iterator[Finding]:
        own = {"namespace": self.installation.namespace, "name": "fairslice"}
        policy = next(
            (p for p in self.objects["networkpolicies"] if own.items() <= p["metadata"].items()), None
        )
        if not policy:
            summary = "fairslice has no NetworkPolicy, so any pod can read every tenant's names and use."
            yield Finding("metrics", Verdict.WARN, summary, fix="Set networkPolicy.enabled=true.")
            return
        peers = [peer for rule in policy["spec"].get("ingress", ()) for peer in rule.get("from", ())]
        terms = (
            term for peer in peers for term in peer.get("namespaceSelector", {}).get("matchExpressions", ())
        )
        allowed = {namespace for term in terms for namespace in term.get("values", ())}
        for namespace in sorted({namespace for namespace, _ in self._running(*_SCRAPERS)} - allowed):
            summary = (
                f"A collector of metrics runs in namespace {namespace}, which our NetworkPolicy does not "
                "name."
            )
            fix = f"If it should read fairslice's, add {namespace} to networkPolicy.metricsNamespaces."
            yield Finding("metrics", Verdict.WARN, summary, fix=fix)

    def _webhooks(self) -> Iterator[Finding]:
        reports = [(each["metadata"]["name"], each.get("status", {})) for each in self.objects["gpunodes"]]
        without_cdi = [node for node, status in reports if status.get("injection") != "own-cdi"]
        for name in (each["metadata"]["name"] for each in self.objects["webhooks"]):
            if without_cdi and any(tracer in name for tracer in _TRACERS):
                summary = (
                    f"Webhook {name} may mount /etc/ld.so.preload in GPU pods, which cannot be loaded beside "
                    f"fairslice's on node {without_cdi[0]}."
                )
                fix = (
                    "Turn on CDI there, with agent.config.injection at auto; or have the tracer skip GPU "
                    "pods."
                )
                yield Finding("tracer", Verdict.WARN, summary, fix=fix)
            elif name > "fairslice" and any(engine in name for engine in _POLICY_ENGINES):
                summary = (
                    f"Webhook {name} runs after fairslice's. If a policy of its adds GPU requests to pods, "
                    f"those pods need the label {GPU_POD}=true beforehand."
                )
                yield Finding("policy-engine", Verdict.NOTE, summary)

    def _quotas(self) -> Iterator[Finding]:
        for kind in ("ResourceQuota", "LimitRange"):
            for each in self.objects[kind.lower() + "s"]:
                for path, cause in quotas.doubts(each | {"kind": kind}):
                    problem, _, fix = cause.partition(": ")
                    where = "{namespace}/{name}".format(**each["metadata"])
                    summary = f"{kind} {where} has {spelt(path)}, and {problem}."
                    yield Finding("resource-quota", Verdict.WARN, summary, fix=f"{fix[0].upper()}{fix[1:]}.")

    def _lapsed_quotas(self) -> Iterator[Finding]:
        policy, _ = read_stored(self.objects["pools"])
        translates = self.installation.controller_config.get("translate")
        for each in self.objects["resourcequotas"] if translates and not policy else ():
            if nvidia.QUOTA_KEY in each["spec"].get("hard", {}):
                where = "{namespace}/{name}".format(**each["metadata"])
                summary = (
                    f"ResourceQuota {where} has {nvidia.QUOTA_KEY}, which does not count translated pods."
                )
                yield Finding(
                    "resource-quota", Verdict.WARN, summary, fix="Give the namespace a Pool with a maximum."
                )

    def _schedulers(self) -> Iterator[Finding]:
        patterns = self.installation.controller_config.get(
            "takeOverSchedulers", DEFAULTS.take_over_schedulers
        )
        for namespace, name in self._running("kube-scheduler"):
            if namespace != self.installation.namespace and not any(
                fnmatchcase(name, each) for each in patterns
            ):
                summary = f"{namespace}/{name} is another scheduler. GPU pods that name it cannot use pools."
                fix = (
                    "If GPU pods must name it, add its scheduler name to "
                    "controller.config.takeOverSchedulers."
                )
                yield Finding("schedulers", Verdict.WARN, summary, fix=fix)

    def _autoscalers(self) -> Iterator[Finding]:
        overlays = [
            each for each in self.objects["nodeoverlays"] if RESOURCE in each["spec"].get("capacity", {})
        ]
        if self.objects["nodepools"] and not overlays:
            summary = "Karpenter knows no instance type that has slices, so it adds no GPU node."
            fix = (
                f"Turn on its feature gate nodeOverlay, and put {RESOURCE} in the capacity of a NodeOverlay."
            )
            yield Finding("autoscaler", Verdict.WARN, summary, fix=fix)
        if any(self._running("cluster-autoscaler")) and not self.installation.controller_config.get(
            "emptyGroupSelector"
        ):
            summary = (
                "Cluster Autoscaler grows an empty group only if its template has slices. On AWS, tag the "
                f"group k8s.io/cluster-autoscaler/node-template/resources/{RESOURCE}. Where there is no "
                "such tag, set controller.config.emptyGroupSelector."
            )
            yield Finding("autoscaler", Verdict.NOTE, summary)

    def _priorities(self) -> Iterator[Finding]:
        names = sorted(
            name
            for each in self.objects["priorityclasses"]
            if each["value"] >= NON_PREEMPTIBLE_PRIORITY
            and (name := each["metadata"]["name"]) not in OURS_FOR
            and not name.startswith(("system-", "fairslice-", "openshift-"))
        )
        is_decided = "preemptibleClasses" in (self.installation.controller_config.get("pools") or {})
        if names and self.objects["pools"] and not is_decided:
            summary = (
                "Pods of these priority classes can never borrow, as a priority of "
                f"{NON_PREEMPTIBLE_PRIORITY} or more is not preempted: {', '.join(names[:10])}."
            )
            fix = (
                "List those that may be preempted in controller.config.pools.preemptibleClasses, or set it "
                "to []."
            )
            yield Finding("priorities", Verdict.WARN, summary, fix=fix)

    def _pools(self) -> Iterator[Finding]:
        policy, _ = read_stored(self.objects["pools"])
        if policy and policy.is_default_unlimited:
            problem, _, fix = UNLIMITED.partition(": ")
            yield Finding(
                "pools",
                Verdict.WARN,
                f"{problem[0].upper()}{problem[1:]}.",
                fix=f"{fix[0].upper()}{fix[1:]}.",
            )
        by_default = [
            each["metadata"]["name"]
            for each in self.objects["pools"]
            if project_of(each)
            and each.get("spec", {}).get("maximum") == -1
            and "gpu_maximum_milli" not in each["metadata"].get("annotations", {}).get(OWN_LIMITS, "")
        ]
        if by_default:
            summary = (
                f"{len(by_default)} Keystone projects, such as pool {by_default[0]}, may take every GPU."
            )
            fix = "Set the default of the registered limit gpu_maximum_milli, or give each project its own."
            yield Finding("pools", Verdict.WARN, summary, fix=fix)
