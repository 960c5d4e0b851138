"""Finds the way in which GPUs reach containers on this node, and keeps the agent's CDI file current."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from fairslice.core.devices.gpus import Gpu
from fairslice.core.devices.injection import InjectionStatus
from fairslice.core.errors import InputError
from fairslice.core.tenants.edits import ContainerEdits
from fairslice.files.host_files import HostFiles
from fairslice.gpu.driver_files import DriverFiles
from fairslice.gpu.toolkit import BY_VARIABLE, read_toolkit
from fairslice.kubelet import cri
from fairslice.kubelet.channel import KubeletError
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.disk import replace_file
from fairslice.node.tenants import cdi, injection

log = logging.getLogger(__name__)

INTERVAL_S = 2.0
RETRY_S = 30.0  # after a trial that failed

_LOADERS = ("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1")
_CDI_OFF = "the container runtime ignores CDI: for containerd 1.7, set enable_cdi = true"
_NO_UVM = "the node has no /dev/nvidia-uvm, which CUDA needs: run `nvidia-modprobe -u -c 0` at each boot"


class Injector:
    def __init__(self, inventory: Inventory, config: AgentConfig, state_dir: Path, pod_uid: str) -> None:
        self._inventory, self._config, self._pod_uid = inventory, config, pod_uid
        self._host = HostFiles(config.host_root) if config.host_root else None
        self._hook = state_dir / cdi.HOOK
        self._tried: object = None
        self._retry_at_s: float | None = None
        self._proved = b""  # the content of the CDI file, if the runtime has been seen to use that
        # CRI-O cannot turn CDI off, and before 1.34 it would hide the mount that shows CDI to be on.
        self._is_containerd = False
        self._cdi_obstacle = "CDI has yet to be tried"

    def edits(self, tenant_folder: Path, cards: Sequence[Gpu]) -> ContainerEdits:
        """Raises InputError if no way works."""
        driver, status = self._inventory.driver, self._inventory.injection
        way, _, problem = status if status.way or status.problem else self._without_cdi()
        if self._config.mode == "kai":  # KAI gives the GPU, through NVIDIA's runtime where there is one
            way = "host-paths" if self._config.injection == "host-paths" else None
            if not (way and driver.files):
                return ContainerEdits()
        if not way or (way == "host-paths" and not driver.files):
            raise InputError(problem or "the driver is not running")
        if way == "own-cdi":
            edits = injection.by_name(way, cards, cdi.KIND)
            return edits + cdi.requirement(tenant_folder) if self._is_containerd else edits
        if way != "host-paths":
            return injection.by_name(way, cards, self._config.cdi_kind)
        assert driver.files
        edits = injection.driver_edits(driver.files, driver.finder.on_host)
        return edits + injection.device_edits(driver.files, driver.finder.on_host, cards)

    async def run(self) -> None:
        while self._config.injection == "auto":
            await asyncio.sleep(INTERVAL_S)
            await self.review()

    async def review(self) -> None:
        if self._config.mode == "kai":
            return
        status = await self._choose()
        if (
            self._config.api == "dra"
            and self._config.injection == "auto"
            and status.way not in (None, "own-cdi")
        ):
            status = InjectionStatus(problem=f"api: dra needs CDI, and {status.note}")
        if status != self._inventory.injection and status.way:
            log.info("GPUs reach containers by %s%s", status.way, status.note and f", as {status.note}")
        self._inventory.note_injection(status)

    async def _choose(self) -> InjectionStatus:
        inventory, driver = self._inventory, self._inventory.driver
        if self._config.injection != "auto":
            return InjectionStatus(self._config.injection)
        if self._host and (driver.released or not inventory.cards):
            # Or a container could start with the paths of a driver that has gone.
            with contextlib.suppress(OSError):
                self._host.path(cdi.FILE).unlink()
        if driver.problem or not inventory.cards:
            return inventory.injection
        status = self._without_cdi()
        if self._host and driver.files and driver.finder.on_host and not status.problem:
            if not any(map(self._host.has, _LOADERS)):
                return status._replace(note="the node has no glibc to run the hook of the agent's CDI file")
            await self._prove_cdi(self._host, driver.files)
            return InjectionStatus("host-paths" if self._cdi_obstacle else "own-cdi", self._cdi_obstacle)
        return status

    def _without_cdi(self) -> InjectionStatus:
        """Mounts and devices are part of every runtime's interface, so `host-paths` needs no trial."""
        driver = self._inventory.driver
        if not driver.files:
            return self._by_nvidias_runtime()
        if driver.finder.on_host and not (driver.files.devices / "nvidia-uvm").exists():
            return InjectionStatus(problem=_NO_UVM)
        return InjectionStatus("host-paths", "the agent does not see the node's files")

    def _by_nvidias_runtime(self) -> InjectionStatus:
        """That has given the agent its own GPUs, or NVML would not have answered."""
        note = "the driver's files were not found on the node"
        try:
            toolkit = self._host and read_toolkit(self._host)
        except InputError as error:
            return InjectionStatus(problem=str(error))
        if not toolkit or toolkit.obeys_variable:
            return InjectionStatus("envvar", note)
        if toolkit.obeys_mounts:
            return InjectionStatus("volume-mounts", note)
        return InjectionStatus(
            problem=f"{note}, and {toolkit.file} has {BY_VARIABLE} = false: set driverRoot to their folder"
        )

    async def _prove_cdi(self, host: HostFiles, files: DriverFiles) -> None:
        """Again whenever the file changes or the runtime restarts."""
        on_host, cards = self._inventory.driver.finder.on_host, self._inventory.cards
        try:
            devices = {uuid: injection.device_edits(files, on_host, [card]) for uuid, card in cards.items()}
            content = cdi.specification(injection.driver_edits(files, on_host), devices, self._hook)
            self._write(host.path(cdi.FILE), content)
            sockets = {path: path.stat().st_mtime_ns for path in map(host.path, cri.SOCKETS) if path.exists()}
        except (OSError, InputError) as error:
            self._cdi_obstacle, self._tried = f"the CDI file cannot be written: {error}", None
            return
        is_due = self._retry_at_s is not None and time.monotonic() >= self._retry_at_s
        if (content, sockets) == self._tried and not is_due:
            return
        self._tried, self._retry_at_s = (content, sockets), None
        failures = []
        for path in sockets:
            try:
                said = await cri.specification_with(path, self._pod_uid, [f"{cdi.KIND}={u}" for u in cards])
            except KubeletError as error:
                failures.append(f"{host.name_of(path)}: {error}")
            else:
                works, self._is_containerd = str(self._hook) in said, "containerd" in path.name
                self._proved, self._cdi_obstacle = (content, "") if works else (b"", _CDI_OFF)
                return
        is_restarting = content == self._proved
        self._retry_at_s = time.monotonic() + (0 if is_restarting else RETRY_S)
        if not is_restarting:
            self._cdi_obstacle = f"CDI could not be tried ({'; '.join(failures) or 'no runtime was found'})"

    def _write(self, path: Path, content: bytes) -> None:
        if not (self._tried and self._hook.exists()):
            replace_file(
                self._hook, (resources.files("fairslice") / "_native" / cdi.HOOK).read_bytes(), 0o755
            )
        path.parent.mkdir(exist_ok=True)
        replace_file(path, content, 0o644)
