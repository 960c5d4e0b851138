"""A real Prometheus scrapes the real agent while everything goes wrong. Later tests break more."""

import contextlib
import json
import os
import re
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest

from fairslice.core.allocation.plans import Place, PodPlan
from fairslice.core.requests.request import RESOURCE
from fairslice.core.units import GIB, SECOND
from fairslice.kube.api import GROUP_VERSION
from fairslice.node.frontends.device_plugin.reconciler import LINGER_S
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.generate import metrics_reference as reference
from hack.harness.kubernetes_node import CONTAINER, NAMESPACE, NODE_NAME, KubernetesNode
from hack.harness.prometheus import DASHBOARD, INTERVAL_S, Prometheus, promtool, rule_groups
from hack.harness.standalone import WORKLOAD
from tests.daemonset.leading import LeadingController

pytestmark = pytest.mark.slow

WINDOW_S = 4
SCRAPING = {"scrapeIntervalSeconds": 3 * INTERVAL_S}
THERMAL_SLOWDOWN = 0x20  # in NVML's mask of clock event reasons
ODD_NAME = 'a"b\\n\n}{{ .Value }}é'
LOAD_MODULE = """
import ctypes, time
from fairslice.sim.workload import Gpu
Gpu().call("cuModuleLoadData", ctypes.byref(ctypes.c_void_p()), b"memory=%d" % 2**31)
time.sleep(3600)
"""


def hurried(rule):
    """With no wait, and seconds for its minutes. test_rules.py has the real durations."""
    expression = re.sub(r"\[\d+[mh]\]", f"[{WINDOW_S}s]", rule["expr"])
    return {key: value for key, value in rule.items() if key != "for"} | {"expr": expression}


@pytest.fixture(scope="module")
def node():
    with tempfile.TemporaryDirectory() as folder:
        cards = [Card(16 * GIB)] * 4
        with KubernetesNode(Path(folder), cards, mode="controller", **SCRAPING) as node:
            node.start_agent()
            node.gpus = [each.labels["gpu"] for each in node.samples("gpu_info")]
            yield node


@pytest.fixture(scope="module")
def controller(node, tmp_path_factory):
    """It leads, and has a pool that is guaranteed half a GPU."""
    spec = {"namespaces": [NAMESPACE], "guarantee": 0.5, "maximum": 3}
    node.api.put(
        "pools", {"apiVersion": GROUP_VERSION, "kind": "Pool", "metadata": {"name": "research"}, "spec": spec}
    )
    node.api.put("nodes", {"metadata": {"name": NODE_NAME}, "status": {"allocatable": {RESOURCE: "252"}}})
    with LeadingController(tmp_path_factory.mktemp("controller"), node.api, **SCRAPING) as controller:
        yield controller


@pytest.fixture(scope="module")
def prometheus(_prometheus_is_installed, node, controller, tmp_path_factory):
    """It waits some seconds before its first scrape."""
    groups = [group | {"rules": list(map(hurried, group["rules"]))} for group in rule_groups()]
    ports = {NODE_NAME: node.port, "other": controller.port}
    with Prometheus(tmp_path_factory.mktemp("prometheus"), ports, groups) as prometheus:
        yield prometheus


def run(node, name, gpu, slices, *command, pool="research", **settings):
    """As if the controller had placed it."""
    plan = PodPlan(places=[Place(containers=[CONTAINER], gpus=[node.gpus[gpu]], slices=slices)], pool=pool)
    folder = node.admit_pod(name, slices, {"plan": plan.text(), **settings})
    wait_until(f"{name} is known", lambda: f"/{name}/{CONTAINER}" in node.log_path.read_text())
    return node.container(folder, node.gpus[gpu], *command)


def fires(prometheus, name, meanwhile=lambda: None, **labels):
    def find():
        meanwhile()
        wanted = {"alertname": f"Fairslice{name}", **labels}.items()
        return [each for each in prometheus.alerts() if wanted <= each["labels"].items()]

    description = wait_until(f"{name} fires with {labels}", find)[0]["annotations"]["description"]
    assert "<" not in description  # as in Prometheus's <no value> and <error expanding template>
    return description


@pytest.fixture(scope="module")
def _tenants(node, prometheus):
    """The first card is shared fairly, the second is not, and the third's tenants have other troubles."""
    for name in "one", "two":
        run(node, name, 0, 16, *WORKLOAD, "--kernel-us=5000", **{"gpu-memory-limit": "8Gi"})
    run(node, "victim", 1, 50, *WORKLOAD, "--kernel-us=5000").hear()
    run(node, "hog", 1, 4, *WORKLOAD, "--kernel-us=600e6")
    run(node, "refused", 2, 4, *WORKLOAD, "--fill-mib=64", "--seconds=600")
    run(node, "grower", 2, 4, sys.executable, "-c", LOAD_MODULE, pool=ODD_NAME)
    node.bare(*WORKLOAD, "--seconds=600", CUDA_VISIBLE_DEVICES=node.gpus[2])


def test_a_short_job_is_billed_in_full_to_its_pool_and_its_totals_outlive_it(node, prometheus):
    began_s = time.time()
    assert (
        run(node, "job", 3, 21, *WORKLOAD, "--kernel-us=5000", "--depth=9", "--seconds=1", pool="jobs").wait()
        == 0
    )
    ran_s = node.machine.snapshot(3).busy_ns / SECOND
    node.delete_pod("job")
    lived_s = time.time() - began_s

    total = 'fairslice_container_gpu_seconds_total{pod="job",pool="jobs"}'
    [(_, charged_s)] = prometheus.wait_for(f"{total} unless on (pod) fairslice_container_info")
    assert 0.9 * ran_s < charged_s < lived_s
    used, reserved = (
        f'fairslice_pool_{item}_gpu_seconds_total{{pool="jobs"}}' for item in ("used", "reserved")
    )
    prometheus.wait_for(f"abs(sum({used} - min_over_time({used}[1d])) - {charged_s}) < 1e-6")
    [(_, reserved_s)] = prometheus.query(f"{reserved} - min_over_time({reserved}[1d])")
    assert ran_s / 3 < reserved_s < (time.time() - began_s - LINGER_S) / 3
    prometheus.wait_for('max_over_time(queue_name:fairslice_used_gpus:rate5m{queue_name="jobs"}[1d]) > 0')
    prometheus.wait_for(
        'max_over_time(namespace_pool:fairslice_used_gpu_hours:increase1h{pool="jobs"}[1d]) > 0'
    )


@pytest.mark.usefixtures("_tenants")
def test_alerts_name_the_tenants_in_trouble(node, prometheus):
    fires(prometheus, "MemoryRefused", namespace=NAMESPACE, pod="refused")
    fires(prometheus, "ReservationIdle", pod="refused")
    fires(prometheus, "MemoryOverQuota", pod="grower", pool=ODD_NAME)
    assert "outside any pod" in fires(prometheus, "EnforcementMissing", gpu=node.gpus[2], node=NODE_NAME)
    fires(prometheus, "ShareMissed", pod="victim")
    fires(prometheus, "FairnessDrift", gpu=node.gpus[1])
    prometheus.wait_for('fairslice_container_time_drift_ratio{pod="victim"} < -0.2')
    prometheus.wait_for(f'0.99 < fairslice_gpu_fairness_ratio{{gpu="{node.gpus[0]}"}} < 1')


@pytest.mark.usefixtures("_tenants")
def test_what_a_pool_holds_above_its_guarantee_is_billed_as_borrowed(prometheus):
    held_gpus = (16 + 16 + 50 + 4 + 4) / 63
    for item, gpus in ("reserved", held_gpus), ("borrowed", held_gpus - 0.5):
        hours = (
            f'namespace_pool:fairslice_{item}_gpu_hours:increase1h{{namespace="{NAMESPACE}",pool="research"}}'
        )
        prometheus.wait_for(f"abs({hours} * 3600 / {WINDOW_S} / {gpus} - 1) < 0.2")


def test_the_sensors_are_exported_in_base_units(node, prometheus):
    readings = {"celsius": 81, "milliwatts": 250_500, "busy_percent": 64, "memory_percent": 32}
    for name, value in readings.items():
        node.machine.set_reading(3, name, value)
    for name, value in (
        ("temperature_celsius", 81),
        ("power_watts", 250.5),
        ("utilization_ratio", 0.64),
        ("memory_bandwidth_utilization_ratio", 0.32),
    ):
        prometheus.wait_for(f'fairslice_gpu_{name}{{gpu="{node.gpus[3]}"}} == {value}')


@pytest.mark.usefixtures("_tenants")
def test_each_query_of_the_dashboard_returns_data(prometheus):
    dashboard = json.loads(DASHBOARD.read_text())
    values = {"$node": NODE_NAME, "$namespace": ".*", "$__rate_interval": "5s", "$__range": "6h"}
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(queries) > len(dashboard["panels"])
    for query in queries:
        query = re.sub(r"\$\w+", lambda match: values[match[0]], query)
        prometheus.wait_for(f"({query.replace(' or vector(0)', '')}) < Inf")  # not NaN
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        prometheus.wait_for(f'{metric}{{{label}!=""}}')


def test_alerts_name_the_cards_in_trouble(node, prometheus):
    node.machine.set_slowdown(0, THERMAL_SLOWDOWN)
    node.machine.raise_xid(3, 79)
    node.kubelet.rivals["nvidia.com/gpu"] = [node.gpus[2]]
    with socket.socket(socket.AF_UNIX) as rival:
        rival.bind(str(node.kubelet_root / "device-plugins/nvidia.sock"))
    fires(prometheus, "GPUSlowed", gpu=node.gpus[0], cause="thermal")
    fires(prometheus, "GPUFaulty", gpu=node.gpus[3])
    fires(prometheus, "GPUContested", gpu=node.gpus[2])


@pytest.mark.usefixtures("_tenants")
def test_promtool_finds_no_fault_and_the_reference_lists_what_is_exported(node, controller):
    texts = node.get("/metrics"), controller.metrics()
    assert [promtool("check", "metrics", text=text) for text in texts] == ["", ""]
    exported = set(re.findall(r"^# TYPE (fairslice_\w+)", "".join(texts), re.MULTILINE))
    listed = set(re.findall(r"^\| `(fairslice_\w+)`", reference.PAGE.read_text(), re.MULTILINE))
    assert exported == {name for name in listed if "_openstack_" not in name}  # that part is switched off


def test_alerts_say_what_the_programs_have_lost(node, controller, prometheus):
    node.end_programs()
    controller.stop()
    node.stop_kubelet()
    node.api.down()
    node.machine.set_nvml_delay(600)

    def kill_the_arbiter():
        with contextlib.suppress(ProcessLookupError, KeyError):
            os.kill(node.children()["arbiter"], signal.SIGKILL)

    fires(prometheus, "ArbiterDown", meanwhile=kill_the_arbiter)
    fires(prometheus, "ControllerDown")
    fires(prometheus, "RegistrationLost", node=NODE_NAME)
    fires(prometheus, "AgentDegraded", part="api_server")
    fires(prometheus, "SamplesStale")
    node.machine.set_nvml_delay(0)
    node.stop_agent()
    fires(prometheus, "AgentDown", node=NODE_NAME)
