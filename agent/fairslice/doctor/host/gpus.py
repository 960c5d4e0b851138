"""The driver, MIG and rival plugins. They are judged from a node's report: its agent's, or one made here."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from fairslice.core.devices import plugin_conflicts
from fairslice.core.devices.gpus import Gpu, is_chosen
from fairslice.core.devices.host_memory import host_memory_caution
from fairslice.core.errors import InputError
from fairslice.core.reports.node_reports import GpuReport, NodeReport, SkippedGpu
from fairslice.core.requests.request import RESOURCE
from fairslice.doctor.host.files import Host
from fairslice.doctor.report import Finding, Verdict
from fairslice.gpu.driver_files import NVML_LIBRARY, DriverFiles
from fairslice.gpu.host_driver import ROOTS, HostDriver
from fairslice.gpu.mig import NO_INSTANCES
from fairslice.gpu.nvml import GpuError, Nvml
from fairslice.kubelet.channel import KubeletError
from fairslice.kubelet.podresources import list_offered
from fairslice.node.config import AgentConfig

OLDEST_DRIVER = 510
OLDEST_DRIVER_FOR_MPS = 545  # of CUDA 12.3, which first tells a process whether it is an MPS client
NEWEST_SINGLE_USER_MPS = (
    550  # the newest whose daemon is known to lack the option; the agent tries each driver's
)

_FIXES = {
    "api": "Wait for the pods from before the change to end, or delete them.",
    "hardware": "Drain the card and reset it, or replace it.",
    "cordon": "Remove it from that annotation when it is ready.",
    "driver": "Bring the driver back.",
    "injection": "Mend that, or set agent.config.injection to a way that the node's runtime has.",
    "disk": "Make room in the state folder, or make it writable.",
}


def check(host: Host) -> Iterator[Finding]:
    report, cards, knows_rivals = _survey(host)
    for finding in judge(report):
        if finding.name == "rivals" and not knows_rivals:
            yield Finding(
                "rivals", Verdict.SKIP, "The kubelet does not say what it offers. It tells only root."
            )
        else:
            yield finding
    for summary, fix in filter(None, map(host_memory_caution, cards)):
        yield Finding("host-memory", Verdict.WARN, summary, fix=fix)


def judge(report: NodeReport) -> Iterator[Finding]:
    version = report.driver_version
    if report.driver_problem:
        fix = "Install the driver. If it is there, name its folder in agent.config.driverRoot."
        yield Finding("driver", Verdict.FAIL, f"{report.driver_problem.partition('. ')[0]}.", fix=fix)
        return
    major = version.partition(".")[0]
    uses_mps = any(gpu.sharing in ("mps", "hybrid") for gpu in report.gpus)
    oldest = OLDEST_DRIVER_FOR_MPS if uses_mps else OLDEST_DRIVER
    if major.isdecimal() and int(major) < oldest:
        fix = f"Upgrade it to {oldest} or later{', which `mps` and `hybrid` need' * uses_mps}."
        yield Finding("driver", Verdict.FAIL, f"Driver {version} is too old.", fix=fix)
    elif uses_mps and major.isdecimal() and int(major) <= NEWEST_SINGLE_USER_MPS:
        summary = (
            f"The MPS daemon of driver {version} can serve only root. Other users' processes take turns."
        )
        yield Finding("driver", Verdict.WARN, summary, fix="Upgrade the driver, or run MPS clients as root.")
    else:
        yield Finding("driver", Verdict.PASS, f"NVML starts, with driver {version}.")
    yield from _cards(report)
    if report.injection_note:
        summary = (
            f"GPUs reach containers by {report.injection}, as {report.injection_note}. So an image's own "
            "/etc/ld.so.preload is hidden, and pods that mount one, as some tracers do, are refused."
        )
        yield Finding(
            "cdi", Verdict.WARN, summary, fix="Turn on CDI: for containerd 1.7, set enable_cdi = true."
        )
    elif report.injection == "own-cdi":
        yield Finding("cdi", Verdict.PASS, "The runtime has been seen to use the agent's CDI file.")
    if taken := [gpu for gpu in report.gpus if gpu.outage == "rival"]:
        summary = " ".join(f"GPU {gpu.index}: {gpu.problem}." for gpu in taken)
        fix = (
            "Stop that plugin on this node, as with the GPU Operator's devicePlugin.enabled=false, or "
            "leave the card to it with agent.config.gpus.exclude."
        )
        yield Finding("rivals", Verdict.FAIL, summary, fix=fix)
    else:
        yield Finding("rivals", Verdict.PASS, "No other plugin competes for these GPUs.")


def _cards(report: NodeReport) -> Iterator[Finding]:
    for each in report.skipped:
        summary = f"GPU {each.index} is not used: {each.reason}."
        if "MIG" in each.reason:
            fix = (
                "Make instances and set `mig: true`; or, to share the whole card, drain it and run "
                f"`nvidia-smi -i {each.index} -mig 0`."
            )
            yield Finding("mig", Verdict.WARN, summary, fix=fix)
        else:
            yield Finding("gpus", Verdict.NOTE, summary)
    for gpu in report.gpus:
        if gpu.outage in _FIXES:
            verdict = Verdict.WARN if gpu.outage in ("cordon", "api") else Verdict.FAIL
            yield Finding("gpus", verdict, f"GPU {gpu.index}: {gpu.problem}.", fix=_FIXES[gpu.outage])
    if not report.gpus:
        fix = "Mend what keeps each GPU out, or keep the agent off this node with agent.nodeSelector."
        yield Finding("gpus", Verdict.FAIL, "No GPU can be shared.", fix=fix)
    elif usable := [gpu for gpu in report.gpus if gpu.healthy]:
        kinds = Counter(gpu.model + f" ({gpu.sharing})" * (gpu.sharing != "turns") for gpu in usable)
        told = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        summary = f"{sum(gpu.slices for gpu in usable)} slices can be offered, of {told}."
        yield Finding("gpus", Verdict.PASS, summary)


def _nvml_library(host: Host) -> Path | None:
    root = host.config.driver_root
    if host.config.injection == "auto" and (found := HostDriver.find(host, (root,) if root else ROOTS)):
        return host.path(found.libraries[NVML_LIBRARY])
    return DriverFiles.find(host.path(root)).libraries / NVML_LIBRARY if root else None


def _survey(host: Host) -> tuple[NodeReport, list[Gpu], bool]:
    """Also returns the GPUs, and whether it is known what other plugins offer."""
    config, now = host.config, datetime.now(UTC)
    try:
        nvml = Nvml(_nvml_library(host), config.integrated_memory_fraction)
    except InputError as error:
        return NodeReport(reported_at=now, driver_problem=str(error)), [], False
    cards: list[Gpu] = []
    skipped = []
    for index in range(nvml.count()):
        try:
            if is_chosen(index, uuid := nvml.uuid(index), config.gpus.include, config.gpus.exclude):
                cards += _as_offered(nvml, index, uuid, config)
        except GpuError as error:
            skipped.append(SkippedGpu(index=index, reason=str(error)))
    taken: dict[str, str] | None = {} if config.mode == "kai" else None  # KAI needs NVIDIA's plugin
    if taken is None:
        with contextlib.suppress(KubeletError):
            offered = asyncio.run(list_offered(host.path(host.kubelet_root)))
            taken = plugin_conflicts.find(
                cards, {name: ids for name, ids in offered.items() if name != RESOURCE}, {}
            )
    gpus = []
    for card in cards:
        defect, rival = nvml.examine(card.whole_uuid).defect, (taken or {}).get(card.uuid)
        gpus.append(
            GpuReport(
                uuid=card.uuid,
                index=card.index,
                model=card.model,
                sharing=card.sharing,
                slices=card.slice_count,
                healthy=not (defect or rival),
                outage="hardware" if defect else "rival" if rival else None,
                problem=defect or rival,
            )
        )
    report = NodeReport(
        reported_at=now, driver_version=nvml.driver_version, gpus=(*gpus,), skipped=(*skipped,)
    )
    return report, cards, taken is not None


def _as_offered(nvml: Nvml, index: int, uuid: str, config: AgentConfig) -> list[Gpu]:
    instances = nvml.adopt_instances(index, uuid) if config.mig else None
    if instances:
        return instances
    if instances is not None:
        raise GpuError(NO_INSTANCES)
    card = nvml.adopt(index, uuid)
    sharing = config.sharing_of(card)
    return [card if sharing == "turns" else card.beside_server(sharing, None)]
