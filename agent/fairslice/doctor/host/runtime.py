"""Whether the container runtime gives a GPU to those who ask in the agent's way, keeps it from the others,
and leaves it with them."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from fairslice.core.errors import InputError
from fairslice.doctor.host.files import Host
from fairslice.doctor.report import Finding, Verdict
from fairslice.gpu.driver_files import DriverFiles
from fairslice.gpu.host_driver import ROOTS, HostDriver
from fairslice.gpu.toolkit import BY_MOUNTS, BY_VARIABLE, Toolkit, read_toolkit

KEEP_OUT = (
    f"In the configuration of NVIDIA's runtime set {BY_VARIABLE} = false, and keep agent.config.injection "
    "at auto. With the GPU Operator, set ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED=false in "
    "toolkit.env."
)

_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_GENERATE = "nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
_SET = "set agent.config.injection to"


class _CdiSpec(NamedTuple):
    kind: str
    devices: list[str]
    host_paths: list[str]


def check(host: Host) -> Iterator[Finding]:
    try:
        toolkit = read_toolkit(host)
    except InputError as error:
        yield Finding(
            "injection", Verdict.FAIL, str(error), fix="Correct it: NVIDIA's runtime cannot read it."
        )
        return
    if problem := _injection_problem(host, toolkit):
        yield Finding("injection", Verdict.FAIL, problem[0], fix=problem[1])
    else:
        yield Finding("injection", Verdict.PASS, f"The node is set up for injection {host.config.injection}.")
    yield _unrequested(toolkit)
    yield _reload(host, toolkit)


def _injection_problem(host: Host, toolkit: Toolkit | None) -> tuple[str, str] | None:
    """What is wrong, and the fix."""
    method, driver_root = host.config.injection, host.config.driver_root
    if method == "auto":
        has_files = HostDriver.find(host, (driver_root,) if driver_root else ROOTS)
        if has_files or (toolkit and not driver_root and (toolkit.obeys_variable or toolkit.obeys_mounts)):
            return None
        return (
            "The driver's files were not found.",
            "Install it, or name its folder in agent.config.driverRoot.",
        )
    if method == "cdi":
        return _cdi_problem(host)
    if method == "host-paths" and driver_root:
        with contextlib.suppress(InputError):
            DriverFiles.find(host.path(driver_root))
            return None
        return (
            f"{driver_root} holds no driver.",
            "Correct agent.config.driverRoot, or install the driver there.",
        )
    if not toolkit:
        return (
            f"Injection {method} needs NVIDIA's container runtime, of which there is no configuration.",
            f"Install NVIDIA's container toolkit, or {_SET} auto.",
        )
    if method == "envvar" and not toolkit.obeys_variable:
        return (
            f"{toolkit.file} has {BY_VARIABLE} = false, so with injection envvar containers get no GPU.",
            f"Keep that, and {_SET} auto.",
        )
    if method == "volume-mounts" and not toolkit.obeys_mounts:
        return (
            f"{toolkit.file} does not accept GPUs as mounts, so containers get no GPU.",
            f"Set {BY_MOUNTS} = true there, or {_SET} auto.",
        )
    return None


def _cdi_problem(host: Host) -> tuple[str, str] | None:
    kind, specs = host.config.cdi_kind, list(_read_cdi_specs(host))
    ours = [spec for spec in specs if spec.kind == kind]
    if not ours:
        others = sorted(
            {spec.kind for spec in specs if any(name.startswith("GPU-") for name in spec.devices)}
        )
        choice = f", or set agent.config.cdiKind to {' or '.join(others)}" if others else ""
        return f"No CDI specification is of the kind {kind}.", f"Run `{_GENERATE}`{choice}."
    named = {name for spec in ours for name in spec.devices}
    facts = "".join(host.text(file) or "" for file in host.names("/proc/driver/nvidia/gpus", "*/information"))
    missing = [uuid for uuid in re.findall(r"GPU UUID:\s*(GPU-[0-9a-f-]+)", facts) if uuid not in named]
    if missing or not any(name.startswith("GPU-") for name in named):
        name = f"{kind}={missing[0] if missing else 'GPU-...'}"
        return f"The CDI name {name} does not resolve.", f"Run `{_GENERATE} --device-name-strategy=uuid`."
    if gone := next((path for spec in ours for path in spec.host_paths if not host.has(path)), None):
        return (
            f"The CDI specification names {gone}, which is gone.",
            f"After a driver upgrade, run `{_GENERATE}`.",
        )
    if re.search(r"^\s*enable_cdi\s*=\s*false", host.text("/etc/containerd/config.toml") or "", re.MULTILINE):
        return "containerd has CDI turned off.", "Set enable_cdi = true in /etc/containerd/config.toml."
    return None


def _read_cdi_specs(host: Host) -> Iterator[_CdiSpec]:
    """A runtime passes over those that it cannot read."""
    for file in (name for folder in _CDI_FOLDERS for name in host.names(folder, "*")):
        if file.endswith((".yaml", ".json")):
            with contextlib.suppress(yaml.YAMLError, AttributeError, LookupError, TypeError, RecursionError):
                spec: Any = yaml.safe_load(host.text(file) or "")
                mounts = (spec.get("containerEdits") or {}).get("mounts") or ()
                devices = [str(device["name"]) for device in spec["devices"]]
                yield _CdiSpec(str(spec["kind"]), devices, [str(mount["hostPath"]) for mount in mounts])


def _unrequested(toolkit: Toolkit | None) -> Finding:
    name = "visible-devices"
    if toolkit and toolkit.obeys_variable:
        summary = (
            f"{toolkit.file} lets any container of NVIDIA's runtime take every GPU with "
            "NVIDIA_VISIBLE_DEVICES, which CUDA's images set. The agent can only report such use."
        )
        return Finding(name, Verdict.WARN, summary, fix=KEEP_OUT)
    return Finding(name, Verdict.PASS, "NVIDIA_VISIBLE_DEVICES gives an unprivileged container no GPU.")


def _reload(host: Host, toolkit: Toolkit | None) -> Finding:
    """On a reload systemd writes each container's device rules anew, from those that it was told of by a
    name under /dev/char. NVIDIA's older hook adds its rules behind systemd's back."""
    name, danger = "systemd-reload", "`systemctl daemon-reload` can take the GPU from running containers"
    if not host.names("/sys/fs/cgroup", "*kube*.slice") + host.names(
        "/sys/fs/cgroup/devices", "*kube*.slice"
    ):
        return Finding(name, Verdict.PASS, "systemd does not manage the pods' cgroups.")
    if unlinked := [device for device in host.names("/dev", "nvidia*") if _lacks_link(host, device)]:
        fix = "Have the node run `nvidia-ctk system create-dev-char-symlinks --create-all` at each boot."
        return Finding(name, Verdict.WARN, f"/dev/char has no link to {unlinked[0]}, so {danger}.", fix=fix)
    if host.config.injection in ("envvar", "volume-mounts") and toolkit and "cdi" not in toolkit.mode:
        summary = f"NVIDIA's runtime is in mode {toolkit.mode}. Where that means its legacy hook, {danger}."
        return Finding(name, Verdict.WARN, summary, fix=f'Give it mode = "cdi", or {_SET} auto.')
    return Finding(name, Verdict.PASS, "systemd knows the GPUs' device files, and keeps their rules.")


def _lacks_link(host: Host, device: str) -> bool:
    with contextlib.suppress(OSError):
        status = host.path(device).stat()
        number = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        return stat.S_ISCHR(status.st_mode) and not host.has(f"/dev/char/{number}")
    return False
