"""The chart as it renders, and as an API server judges it. No pod runs here."""

import json
from importlib import metadata

import pytest
import yaml

from fairslice.controller.config import ControllerConfig
from fairslice.files import config_files
from fairslice.node.config import AgentConfig
from hack.cluster import helm
from hack.cluster.kubectl import listing
from hack.cluster.sandbox import CommandError
from hack.cluster.waiting import wait_until
from hack.generate import chart
from tests import manual

pytestmark = pytest.mark.cluster

VALUES = helm.CHART.parent / "values"
PLATFORMS = {path.stem: [f"--values={path}"] for path in sorted(VALUES.glob("*.yaml"))}
PLATFORMS["openshift"] = PLATFORMS["gpu-operator"] + PLATFORMS["openshift"]
EVERY_OPTION = {
    "image": {
        "repository": "registry.example.com:5000/fairslice",
        "tag": "1.10",
        "pullSecrets": ["registry"],
    },
    "agent": {
        "config": {
            "evictAfter": {"kernelSeconds": 1_000_000},
            "cgroupRoot": "/cgroups",
            "enforcement": False,
        },
        "kubeletRoot": "/data/my kubelet",
        "maxUnavailable": "10%",
        "affinity": {"nodeAffinity": {}},
    },
    "controller": {"nodeSelector": {"role": "system"}, "tolerations": [{"operator": "Exists"}]},
}
WITH_HOOK = {"alwaysRenderUninstallHook": True}
CONFIGS = {"ConfigMap/fairslice-agent": AgentConfig, "ConfigMap/fairslice-controller": ControllerConfig}
VARIANTS = {
    **{name: ({}, options) for name, options in PLATFORMS.items()},
    **{f"mode {mode}": ({**EVERY_OPTION, "mode": mode}, []) for mode in ("controller", "node", "kai")},
    "space": ({"agent": {"config": {"mig": True, "mps": "all", "hybrid": [0]}}}, PLATFORMS["gke"]),
}


def named(objects):
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


@pytest.mark.parametrize("path", chart.GENERATED, ids=lambda path: path.name)
def test_a_generated_file_is_current(path):
    assert path.read_text() == chart.GENERATED[path](), "run `python -m hack.generate.chart`"


def test_the_chart_installs_the_packages_version():
    assert yaml.safe_load((helm.CHART / "Chart.yaml").read_text())["appVersion"] == metadata.version(
        "fairslice"
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_and_the_programs_accept_what_is_rendered_for(control_plane, variant, tmp_path):
    values, options = VARIANTS[variant]
    objects = named(helm.render(values, *options))
    objects.pop("SecurityContextConstraints/fairslice-agent", None)  # only OpenShift knows the kind

    dry_run = ["--server-side", "--force-conflicts", "--dry-run=server", "--warnings-as-errors"]
    control_plane.kubectl("apply", *dry_run, "--filename=-", stdin=listing(objects.values()))

    for name, kind in CONFIGS.items():
        if name in objects:
            (tmp_path / "config.yaml").write_text(objects[name]["data"]["config.yaml"])
            assert config_files.load(tmp_path / "config.yaml", kind).mode == values.get("mode", "controller")


@pytest.mark.parametrize(
    ("values", "culprit"),
    [
        ({"mode": "standalone"}, "mode"),
        ({"agnet": {}}, "agnet"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"agent": {"config": {"evictAfter": {"kernelSecs": 5}}}}, "kernelSecs"),
        ({"agent": {"config": {"injection": "host-paths"}}}, "driverRoot"),
        ({"agent": {"config": {"mode": "kai"}}}, "mode"),
        ({"mode": "kai", "agent": {"config": {"hybrid": [0]}}}, "do not work in mode kai"),
        ({"agent": {"config": {"mps": [0, 1], "hybrid": [1]}}}, "both name 1"),
        ({"agent": {"config": {"mps": "all", "hybrid": "all"}}}, "both name all"),
        ({"agent": {"config": {"hybrid": True}}}, "hybrid"),
        ({"agent": {"stateDir": "state"}}, "stateDir"),
        ({"agent": {"resources": {"limits": {"cpu": 1}}}}, "cpu"),
        ({"controller": {"replicas": 0}}, "replicas"),
    ],
    ids=str,
)
def test_a_mistake_in_the_values_is_named_before_anything_is_installed(values, culprit):
    with pytest.raises(CommandError, match=culprit):
        helm.render(values)


@pytest.mark.parametrize("block", manual.yaml_for("chart"), ids=str)
def test_the_manuals_values_change_what_is_rendered(block):
    assert helm.render(*block.documents()) != helm.render({})


def test_only_the_agents_pod_needs_more_than_the_restricted_profile(control_plane):
    kubectl = control_plane.kubectl.within("restricted")
    kubectl("create", "namespace", "restricted")
    kubectl("label", "namespace", "restricted", "pod-security.kubernetes.io/enforce=restricted")
    wait_until("it has its account", lambda: kubectl.list("serviceaccounts"))
    objects = named(helm.render(WITH_HOOK))

    def try_pod_of(name):
        spec = {**pod_spec(objects[name]), "serviceAccountName": "default"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        kubectl("create", "--dry-run=server", "--filename=-", stdin=json.dumps(pod))

    try_pod_of("Deployment/fairslice-controller")
    try_pod_of("Job/fairslice-uninstall")
    objects = named(helm.render({"agent": {"config": {"injection": "envvar"}}}))
    with pytest.raises(CommandError, match="hostPID") as refusal:
        try_pod_of("DaemonSet/fairslice-agent")
    assert "privileged" not in str(refusal.value)


def test_a_removal_hook_that_fails_ends_before_helm_gives_up_and_is_deleted():
    hook = named(helm.render(WITH_HOOK, "--show-only=templates/uninstall.yaml"))
    assert hook["Job/fairslice-uninstall"]["spec"]["activeDeadlineSeconds"] < 300
    for each in hook.values():
        assert "hook-failed" in each["metadata"]["annotations"]["helm.sh/hook-delete-policy"].split(",")


def test_the_first_pod_is_confined_as_the_restricted_profile_demands():
    first_pod = yaml.safe_load((VALUES.parent / "examples/first-pod.yaml").read_text())
    # The API server judges the hook's context, above.
    (hook,) = pod_spec(named(helm.render(WITH_HOOK))["Job/fairslice-uninstall"])["containers"]
    (main,) = first_pod["spec"]["containers"]
    assert main["securityContext"] | {"readOnlyRootFilesystem": True} == hook["securityContext"]


def test_an_agent_that_never_evicts_has_no_right_to():
    def rules(values):
        return named(helm.render(values))["ClusterRole/fairslice-agent"]["rules"]

    eviction = {"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]}
    never = {"evictForNeighbours": False, "followDriverUpgrades": False}
    assert rules({}) == [*rules({"agent": {"config": never}}), eviction]
    assert rules({"agent": {"config": never | {"evictAfter": {"kernelSeconds": 60}}}}) == rules({})


def test_each_mode_has_only_the_parts_that_it_needs():
    def parts(mode):
        objects = helm.render({"mode": mode}, "--no-hooks")
        pods = [pod_spec(each) for each in objects if each["kind"] in ("DaemonSet", "Deployment")]
        webhooks = [hook for each in objects for hook in each.get("webhooks", [])]
        return {each["name"] for pod in pods for each in pod["containers"] + webhooks}

    assert parts("node") == {"agent"}
    reviews = {f"{name}.fairslice.io" for name in ("pods", "pod-updates", "final-pods")}
    assert parts("kai") == {"agent", "controller", *reviews}
    assert parts("controller") == parts("kai") | {"scheduler", "pools.fairslice.io"}


@pytest.mark.parametrize(
    ("key", "platform", "volume"), [("mps", "gke", "host"), ("hybrid", "bottlerocket", "all-gpus")]
)
def test_the_mps_daemons_get_a_pod_that_reaches_the_driver_as_the_agents_does(key, platform, volume):
    objects = named(helm.render({"agent": {"config": {key: [0]}}}, *PLATFORMS[platform]))
    agent, daemons = (pod_spec(objects[f"DaemonSet/fairslice-{name}"]) for name in ("agent", "mps"))
    assert "--external-mps" in agent["containers"][0]["args"]
    for pod in (agent, daemons):
        mounts = {each["name"] for each in pod["containers"][0]["volumeMounts"]}
        assert {"state", volume} <= mounts == {each["name"] for each in pod["volumes"]}


def test_the_prometheus_operator_gets_every_rule_and_keeps_the_tenants_labels():
    labels = {"release": "prometheus"}
    objects = named(helm.render({"monitoring": {"podMonitor": True, "rules": True, "labels": labels}}))
    monitor, rules = objects["PodMonitor/fairslice"], objects["PrometheusRule/fairslice"]

    files = sorted(helm.CHART.glob("files/rules/*.yaml"))
    assert rules["spec"]["groups"] == [
        group for file in files for group in yaml.safe_load(file.read_text())["groups"]
    ]
    assert all(each["metadata"]["labels"].items() >= labels.items() for each in (monitor, rules))
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint["honorLabels"]
    for name in ("DaemonSet/fairslice-agent", "Deployment/fairslice-controller"):
        pod_labels = objects[name]["spec"]["template"]["metadata"]["labels"]
        assert pod_labels.items() >= monitor["spec"]["selector"]["matchLabels"].items()
        assert endpoint["port"] in [
            port["name"] for port in pod_spec(objects[name])["containers"][0]["ports"]
        ]


def test_grafanas_sidecar_gets_the_dashboard_unchanged():
    config_map = named(helm.render({"monitoring": {"dashboard": True}}))["ConfigMap/fairslice-dashboard"]
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert list(config_map["data"].values()) == [(helm.CHART / "files/dashboard.json").read_text()]


def limits(name):
    return [{"name": "a", "image": "none", "resources": {"limits": {name: 1}}}]


# Each is a pod's metadata, and what it has in its spec beside a plain container.
PODS = {
    "plain": ({}, {}),
    "whole-gpu": (
        {"labels": {"app": "a"}, "annotations": {"note": "b"}},
        {"containers": limits("nvidia.com/gpu")},
    ),
    "memory": ({}, {"containers": limits("fairslice.io/gpu-memory")}),
    "init": ({}, {"initContainers": limits("fairslice.io/slices")}),
    "annotation": ({"annotations": {"fairslice.io/fraction": "0.5"}}, {}),
    "label": ({"labels": {"fairslice.io/gang": "a"}}, {}),
    "kai": ({"annotations": {"gpu-fraction": "0.5"}}, {}),
    "kai-scheduler": ({}, {"schedulerName": "kai-scheduler"}),
    "network-card": ({}, {"containers": limits("nvidia.com/hostdev")}),
    "hami": ({}, {"containers": limits("nvidia.com/gpumem")}),
}
OURS = {"memory", "init", "annotation", "label"}


@pytest.fixture
def dead_webhooks(control_plane):
    yield control_plane
    control_plane.install({})
    wait_until("the webhooks are called no more", lambda: not blocked_pods(control_plane))


def blocked_pods(control_plane):
    plain = {"containers": [{"name": "main", "image": "none"}]}
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **meta}, "spec": plain | spec}
        for name, (meta, spec) in PODS.items()
    ]
    try:
        output = control_plane.kubectl("create", "--dry-run=server", "--filename=-", stdin=listing(pods))
    except CommandError as error:
        output = str(error)
    blocked = {name for name in PODS if f"pod/{name} created" not in output}
    assert output.count("failed calling webhook") == len(blocked), output
    return blocked


@pytest.mark.slow
def test_with_the_webhook_down_only_pods_that_ask_fairslice_for_a_gpu_are_blocked(dead_webhooks):
    for values, expected in [
        ({}, OURS),
        ({"mode": "kai"}, {*OURS, "kai"}),
        ({"controller": {"config": {"translate": ["hami"]}}}, {*OURS, "hami", "whole-gpu"}),
        ({"controller": {"config": {"translate": ["hkube"]}}}, {*OURS, "kai"}),
        ({"controller": {"config": {"translate": ["kai"]}}}, {*OURS, "kai", "kai-scheduler"}),
    ]:
        dead_webhooks.install(values)
        dead_webhooks.route_webhooks(port=1)
        wait_until(
            f"just {expected} are blocked", lambda wanted=expected: blocked_pods(dead_webhooks) == wanted
        )
