"""What is installed, read from the chart's own objects, and the checks that need no pod."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import yaml

from fairslice.core.devices.injection import BY_NVIDIAS_RUNTIME
from fairslice.core.errors import InputError
from fairslice.doctor.report import Finding, Verdict
from fairslice.kube.api import Api, ApiError, Object

AGENT, CONTROLLER = "fairslice-agent", "fairslice-controller"


async def find(api: Api, path: str) -> Object | None:
    try:
        return await api.get(path)
    except ApiError as error:
        if error.status != 404:
            raise
    return None


@dataclass(frozen=True)
class Installation:
    namespace: str
    daemon_set: Object
    agent_config: Object
    deployment: Object | None
    controller_config: Object
    runtime_classes: frozenset[str]  # all that the cluster has
    groups: tuple[tuple[Object, Object], ...] = ()  # the other DaemonSets of agents, with their configuration

    @classmethod
    async def read(cls, api: Api) -> Self:
        found = await api.get("/apis/apps/v1/daemonsets", fieldSelector=f"metadata.name={AGENT}")
        if not found["items"]:
            raise InputError(
                f"this cluster has no DaemonSet {AGENT}: install fairslice, or run `fairslice doctor --host` "
                "on a node to check it beforehand"
            )
        daemon_set = found["items"][0]
        namespace = daemon_set["metadata"]["namespace"]

        async def config(name: str) -> Object:
            files = (await find(api, f"/api/v1/namespaces/{namespace}/configmaps/{name}") or {}).get(
                "data", {}
            )
            try:
                return dict(yaml.safe_load(files.get("config.yaml", "{}")))
            except (yaml.YAMLError, TypeError, ValueError):
                raise InputError(
                    f"ConfigMap {name} holds no configuration: run `helm upgrade` again"
                ) from None

        classes = await api.get("/apis/node.k8s.io/v1/runtimeclasses")
        ours = await api.get(f"/apis/apps/v1/namespaces/{namespace}/daemonsets")
        groups = [each for each in ours["items"] if each["metadata"]["name"].startswith(AGENT + "-")]
        return cls(
            namespace,
            daemon_set,
            await config(AGENT),
            await find(api, f"/apis/apps/v1/namespaces/{namespace}/deployments/{CONTROLLER}"),
            await config(CONTROLLER),
            frozenset(each["metadata"]["name"] for each in classes["items"]),
            tuple([(each, await config(each["metadata"]["name"])) for each in groups]),
        )

    def of_agent(self, pod: Object) -> Self:
        """As it is on this agent's node."""
        owners = {each["name"] for each in pod["metadata"].get("ownerReferences", ())}
        for daemon_set, config in self.groups:
            if daemon_set["metadata"]["name"] in owners:
                return replace(self, daemon_set=daemon_set, agent_config=config)
        return self

    @property
    def mode(self) -> str:
        return str(self.agent_config.get("mode", "node"))

    @property
    def uses_dra(self) -> bool:
        return self.agent_config.get("api") == "dra"

    @property
    def pod(self) -> Object:
        """The spec of the agent's pods."""
        return dict(self.daemon_set["spec"]["template"]["spec"])

    @property
    def simulated(self) -> bool:
        return any(word.startswith("--simulate") for word in self.pod["containers"][0].get("args", ()))

    def host_path(self, volume: str) -> str:
        return next((each["hostPath"]["path"] for each in self.pod["volumes"] if each["name"] == volume), "/")

    def check(self) -> Iterator[Finding]:
        yield self._agents()
        if self.mode != "node":
            yield self._controller()
        yield self._runtime_class()

    def _agents(self) -> Finding:
        statuses = [
            each.get("status", {}) for each in (self.daemon_set, *(group[0] for group in self.groups))
        ]
        wanted, ready = (
            sum(s.get(key, 0) for s in statuses) for key in ("desiredNumberScheduled", "numberReady")
        )
        if not wanted:
            fix = (
                "Give the GPU nodes the labels in agent.nodeSelector, and their taints to agent.tolerations."
            )
            return Finding("agents", Verdict.FAIL, "No node is chosen to run the agent.", fix=fix)
        summary = f"{ready} of {wanted} agents are ready, in mode {self.mode}."
        if ready < wanted:
            fix = f"See each node's findings, and `kubectl -n {self.namespace} describe daemonset {AGENT}`."
            return Finding("agents", Verdict.FAIL, summary, fix=fix)
        return Finding("agents", Verdict.PASS, summary)

    def _controller(self) -> Finding:
        ready = (self.deployment or {}).get("status", {}).get("readyReplicas", 0)
        if ready:
            return Finding("controller", Verdict.PASS, f"Replicas that are ready: {ready}.")
        fix = f"See `kubectl -n {self.namespace} logs deployment/{CONTROLLER} --all-containers`."
        return Finding("controller", Verdict.FAIL, "No replica is ready, so no GPU pod can be made.", fix=fix)

    def _runtime_class(self) -> Finding:
        name, tenants_key = "runtime-class", "controller.config.runtimeClassName"
        agents, tenants = self.pod.get("runtimeClassName"), self.controller_config.get("runtimeClassName")
        for key, value in (("agent.runtimeClassName", agents), (tenants_key, tenants)):
            if value and value not in self.runtime_classes:
                choice = " or ".join(sorted(self.runtime_classes)) or "nothing"
                summary = f"{key} is {value}, but there is no such RuntimeClass."
                return Finding(name, Verdict.FAIL, summary, fix=f"Create it, or set that value to {choice}.")
        needs_runtime = self.agent_config.get("injection") in BY_NVIDIAS_RUNTIME
        if agents and not tenants and needs_runtime and not self.simulated and self.mode != "kai":
            summary = (
                f"The agent has the runtime class {agents}. GPU pods may need it too, and are not given it."
            )
            fix = (
                f"Set {tenants_key} to {agents}." if self.mode == "controller" else "Name it in each GPU pod."
            )
            return Finding(name, Verdict.WARN, summary, fix=fix)
        summary = f"The agent has {agents or 'the default runtime'}, and GPU pods {tenants or 'the default'}."
        return Finding(name, Verdict.PASS, summary)
