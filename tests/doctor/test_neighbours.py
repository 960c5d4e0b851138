"""The doctor names the setting that each neighbour needs, and is quiet once that is made."""

from collections import defaultdict

import pytest

from fairslice.doctor.cluster.installation import Installation
from fairslice.doctor.cluster.neighbours import Neighbours
from tests.core.pools.objects import pool


def item(name, namespace="other", **fields):
    return {"metadata": {"name": name, "namespace": namespace}, **fields}


def running(name, image, namespace="other"):
    return [item(name, namespace, spec={"template": {"spec": {"containers": [{"image": image}]}}})]


PEER = {"namespaceSelector": {"matchExpressions": [{"values": ["monitoring"]}]}}
POLICY = item("fairslice", "fairslice", spec={"ingress": [{}, {"from": [PEER]}]})


def findings(objects, config):
    installation = Installation("fairslice", {}, {"mode": "controller"}, None, config, frozenset())
    return list(
        Neighbours(installation, defaultdict(list, {"networkpolicies": [POLICY]} | objects)).findings()
    )


def keystones(own_limits):
    project = pool("openstack-p", maximum=-1)
    project["metadata"] |= {
        "labels": {"fairslice.io/openstack-project": "p"},
        "annotations": {"fairslice.io/openstack-limits": own_limits},
    }
    return [project, pool("default", maximum=0)]


CASES = {
    "devicePlugin.enabled=false": (
        {"clusterpolicies": [item("p", spec={})]},
        {"clusterpolicies": [item("p", spec={"devicePlugin": {"enabled": False}})]},
    ),
    "networkPolicy.metricsNamespaces": (
        {"statefulsets": running("p", "example.com/prometheus/prometheus:v3@sha256:0")},
        {"statefulsets": running("p", "example.com/prometheus/prometheus:v3", "monitoring")},
    ),
    "networkPolicy.enabled": ({"networkpolicies": []}, {"networkpolicies": [POLICY]}),
    "Turn on CDI": (
        {"webhooks": [item("datadog-webhook")], "gpunodes": [item("n", status={"injection": "host-paths"})]},
        {"gpunodes": [item("n", status={"injection": "own-cdi"})]},
    ),
    "requests.fairslice.io/slices: 32": (
        {"resourcequotas": [item("q", spec={"hard": {"limits.fairslice.io/gpu-memory": "8Gi"}})]},
        {"resourcequotas": [item("q", spec={"hard": {"requests.fairslice.io/slices": "32", "pods": "3"}})]},
    ),
    "use a Pool": (
        {
            "limitranges": [
                item("l", spec={"limits": [{"type": "Container", "max": {"fairslice.io/slices": "8"}}]})
            ]
        },
        {"limitranges": [item("l", spec={"limits": [{"type": "Container", "max": {"cpu": "8"}}]})]},
    ),
    "takeOverSchedulers": (
        {"deployments": running("packer", "example.com:5000/kube-scheduler:v1.34.3")},
        {"deployments": running("lab-user-scheduler", "example.com:5000/kube-scheduler:v1.34.3")},
    ),
    "NodeOverlay": (
        {"nodepools": [item("gpus")]},
        {"nodeoverlays": [item("o", spec={"capacity": {"fairslice.io/slices": "89"}})]},
    ),
    "a Pool named default": ({"pools": [pool("a")]}, {"pools": [pool("a"), pool("default", maximum="100%")]}),
    "gpu_maximum_milli": ({"pools": keystones("")}, {"pools": keystones("gpu_maximum_milli")}),
}


@pytest.mark.parametrize("setting", CASES)
def test_the_fix_names(setting):
    wrong, mended = CASES[setting]
    (finding,) = findings(wrong, {})
    assert setting in finding.fix
    assert findings(wrong | mended, {}) == []


def test_cluster_autoscaler_is_told_of_until_empty_groups_are_provided_for():
    objects = {"deployments": running("a", "example.com/autoscaling/cluster-autoscaler:v1.34.0")}
    (finding,) = findings(objects, {})
    assert "node-template/resources/fairslice.io/slices" in finding.summary
    assert findings(objects, {"emptyGroupSelector": {"a": "b"}}) == []


def test_the_clusters_own_high_classes_are_named_until_the_administrator_has_decided():
    values = {"corp-batch": 1000, "low": 10, "build": 100, "system-node-critical": 2 * 10**9}
    classes = [item(name, value=value) for name, value in values.items()]
    objects = {"priorityclasses": classes, "pools": [pool("default", maximum=0)]}
    (finding,) = findings(objects, {})
    assert finding.summary.endswith(": corp-batch.") and "preemptibleClasses" in finding.fix
    assert findings(objects, {"pools": {"preemptibleClasses": []}}) == []


def test_a_quota_that_translation_goes_round_is_named_until_there_are_pools():
    objects = {"resourcequotas": [item("q", spec={"hard": {"requests.nvidia.com/gpu": "2"}})]}
    assert "does not count translated pods" in findings(objects, {"translate": ["nvidia"]})[-1].summary
    with_pools = objects | {"pools": [pool("default", maximum=0)]}
    assert "translated" not in str(findings(with_pools, {"translate": ["nvidia"]}))
