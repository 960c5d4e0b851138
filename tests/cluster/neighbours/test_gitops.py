"""The chart as Argo CD, Flux and `helm template` render it."""

import pytest

from hack.cluster import helm
from hack.cluster.sandbox import CommandError
from tests.cluster.install.test_chart import named, pod_spec

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(
    ("version", "tag"),
    [
        ("1.34", "v1.34.0"),
        ("v1.34", "v1.34.0"),
        ("v1.33.5-eks-113cf36", "v1.33.5"),
        ("v1.31.4+k3s1", "v1.31.4"),
    ],
)
def test_the_scheduler_is_of_the_clusters_version_however_that_is_written(version, tag):
    options = f"--kube-version={version}", "--include-crds", "--api-versions=monitoring.coreos.com/v1"
    assert f"kube-scheduler:{tag}" in helm.render_text({}, *options)


def test_it_renders_the_same_each_time_and_nothing_that_would_uninstall():
    values = {"agent": {"groupLabel": "pool", "groups": {name: {} for name in "abcdef"}}}
    assert len({helm.render_text(values) for _ in range(3)}) == 1
    assert "uninstall" not in helm.render_text({})
    assert "Job/fairslice-uninstall" in named(helm.render({"alwaysRenderUninstallHook": True}))


def test_every_node_is_in_one_group_which_has_its_own_settings():
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    }
    groups = {"a100": {"config": {"mps": "all", "guests": False, "injection": "envvar"}}}
    agent = {"affinity": affinity, "config": {"guests": True}, "groupLabel": "pool", "groups": groups}
    objects = named(helm.render({"agent": agent}))

    rest, group = (pod_spec(objects[f"DaemonSet/fairslice-agent{suffix}"]) for suffix in ("", "-a100"))
    outside = {"key": "pool", "operator": "NotIn", "values": ["a100"]}
    assert rest["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ] == [{"matchExpressions": [*term["matchExpressions"], outside]} for term in terms]
    assert (group["affinity"], group["nodeSelector"]["pool"]) == (affinity, "a100")
    assert [pod["containers"][0]["securityContext"].get("privileged") for pod in (rest, group)] == [
        True,
        None,
    ]
    assert "guests: false" in objects["ConfigMap/fairslice-agent-a100"]["data"]["config.yaml"]
    assert [name for name in objects if "mps" in name] == ["DaemonSet/fairslice-mps-a100"]
    with pytest.raises(CommandError, match="groupLabel"):
        helm.render({"agent": {"groups": groups}})


def test_only_the_monitoring_may_read_the_metrics_and_anybody_may_call_the_webhook():
    values = {"networkPolicy": {"metricsNamespaces": ["ours"]}, "monitoring": {"kaiNamespace": "kai"}}
    objects = named(helm.render(values))
    policy = objects["NetworkPolicy/fairslice"]["spec"]
    sources = {port["port"]: rule.get("from") for rule in policy["ingress"] for port in rule["ports"]}
    named_ones = {
        "key": "kubernetes.io/metadata.name",
        "operator": "In",
        "values": ["fairslice", "kai", "ours"],
    }
    monitoring = [{"namespaceSelector": {"matchExpressions": [named_ones]}}]
    assert sources == {9443: None, 9410: monitoring, 9411: monitoring}
    for name in ("DaemonSet/fairslice-agent", "Deployment/fairslice-controller"):
        template = objects[name]["spec"]["template"]
        assert template["metadata"]["labels"].items() >= policy["podSelector"]["matchLabels"].items()
        assert {
            port["containerPort"] for port in template["spec"]["containers"][0]["ports"]
        } <= sources.keys()


def test_kais_prometheus_gets_a_service_monitor_and_the_rules_that_it_needs():
    objects = named(helm.render({"mode": "kai", "monitoring": {"kaiNamespace": "kai"}}))
    monitor, rules = (
        objects[f"{kind}/fairslice-accounting"] for kind in ("ServiceMonitor", "PrometheusRule")
    )
    for each in (monitor, rules):
        assert (each["metadata"]["namespace"], each["metadata"]["labels"]["kai.scheduler/accounting"]) == (
            "kai",
            "true",
        )
    assert "queue_name:fairslice_used_or_allocated_gpus:rate5m" in str(rules["spec"])
    service, agents = (
        objects["Service/fairslice-metrics"],
        objects["DaemonSet/fairslice-agent"]["spec"]["template"],
    )
    assert monitor["spec"]["namespaceSelector"]["matchNames"] == [service["metadata"]["namespace"]]
    assert service["metadata"]["labels"].items() >= monitor["spec"]["selector"]["matchLabels"].items()
    assert agents["metadata"]["labels"].items() >= service["spec"]["selector"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
