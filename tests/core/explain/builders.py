"""Reports and API objects, with the usual values filled in."""

import json
from datetime import UTC, datetime

from click.testing import CliRunner

from fairslice.cli import main
from fairslice.core.reports.pod_reports import ContainerReport, GpuUsage, Pace, PodReport
from fairslice.core.units import GIB

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def holding(**fields):
    usual = {"card_bytes": 16 * GIB, "quota_bytes": 4 * GIB, "used_bytes": 3 * GIB, "peak_bytes": 3 * GIB}
    return GpuUsage(**{"uuid": "GPU-0", "model": "Card", **usual, **fields})


def container(gpu=None, **fields):
    """It is busy and alone."""
    usual = {"name": "main", "time_share": 0.25, "recent": Pace(busy=1, entitled=1), "highest_demand": 1}
    return ContainerReport(**{**usual, "gpus": (gpu or holding(),), **fields})


def report(*containers, name="pod", **fields):
    usual = {"namespace": "team", "pod_uid": f"uid-{name}", "node": "node", "reported_at": NOW}
    return PodReport(name=name, containers=containers or (container(),), **usual | fields)


def put_pod(api, pod_report):
    """A running pod and its GPUPod, which is fresh."""
    metadata = {"namespace": pod_report.namespace, "name": pod_report.name}
    status = pod_report.model_copy(update={"reported_at": datetime.now(UTC)}).model_dump(mode="json")
    api.put("gpupods", {"metadata": metadata, "status": status})
    names = [each.name for each in pod_report.containers]
    limits = {"limits": {"fairslice.io/slices": "16"}}
    pod = {
        "metadata": metadata | {"uid": pod_report.pod_uid},
        "spec": {
            "nodeName": pod_report.node,
            "containers": [{"name": n, "resources": limits} for n in names],
        },
        "status": {
            "phase": "Running",
            "containerStatuses": [{"name": name, "state": {"running": {}}} for name in names],
        },
    }
    api.put("pods", pod)


def fairslice(*words, **environment):
    """In this process, which spares loading the Kubernetes client each time."""
    return CliRunner().invoke(main, [str(word) for word in words], env=environment, catch_exceptions=False)


def as_json(*words, **environment):
    result = fairslice(*words, "-o", "json", **environment)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
