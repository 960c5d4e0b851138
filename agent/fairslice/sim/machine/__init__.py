"""A simulated machine: a folder laid out like a driver root, which any number of processes can share.

Programs use it through `libcuda.so.1` and `libnvidia-ml.so.1`. This module reads what really happened on
one, and makes it fail.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from fairslice.core.errors import InputError
from fairslice.sim.machine import driver_root, ledger
from fairslice.sim.machine.cards import Card, parse_cards, specs_of

__all__ = ["Card", "CgroupLimit", "Machine", "ProcessUse", "Snapshot", "parse_cards"]

# Short names for `fail_nvml`, each for the calls whose names begin so.
NVML_CALL_KINDS = {
    "all": "nvml",
    "handle": "nvmlDeviceGetHandleBy",
    "memory": "nvmlDeviceGetMemoryInfo",
    "processes": "nvmlDeviceGetComputeRunningProcesses",
    "utilization": "nvmlDeviceGetUtilizationRates",
    "events": "nvmlDeviceRegisterEvents",
}


class CgroupLimit(NamedTuple):
    soft_bytes: int
    hard_bytes: int


class ProcessUse(NamedTuple):
    pid: int  # in the caller's namespace; 0 if unknown there
    alive: bool
    memory_bytes: int
    peak_memory_bytes: int
    busy_ns: int  # in which its work ran; streams that overlap count once
    kernels_done: int
    queued_ns: int
    longest_wait_ns: int  # the longest that its queued work waited for a slice
    stalled_ns: int  # slices burnt by its kernels while they waited for their peers or for the host
    calls: int  # into the driver, up to its last launch on this card
    host_bytes: int  # that a checkpoint has moved to the host
    is_copying: int  # 1 during a checkpoint or a restore


@dataclass(frozen=True)
class Snapshot:
    now_ns: int
    busy_ns: int  # useful time, without the cost of switching
    used_bytes: int  # without the driver's reserve
    processes: list[ProcessUse]  # the last 256 to die, then the living
    failed_restores: int

    def process(self, pid: int) -> ProcessUse:
        """The latest process with this PID. Raises KeyError if none has used the card."""
        return {process.pid: process for process in self.processes}[pid]


class Machine:
    def __init__(self, root: Path | str) -> None:
        # Not resolved: /proc/PID/root leads into another mount namespace, but reads as a link to /.
        self.root = Path(root).absolute()
        self.library_dir = self.root / "lib"
        self._ledger = ledger.Ledger(self.root / "dev/nvidiactl")
        # Methods number GPUs as here: the cards, then all their MIG instances.
        self.uuids = [
            f"{'MIG' if spec.instance_id else 'GPU'}-{uuid.UUID(bytes=bytes(spec.uuid))}"
            for spec in self._ledger.specs()
        ]
        self._pids_by_serial: dict[int, dict[int, int]] = {}

    @classmethod
    def create(cls, root: Path | str, cards: Sequence[Card], host: str = "") -> Self:
        """Builds a machine at `root`. One that is there with the same cards goes on undisturbed.

        `host` tells apart the UUIDs of machines that have the same `root`.
        """
        root = Path(root).resolve()
        driver_root.install(root, specs_of(cards, host + root.as_uri()))
        return cls(root)

    def environment(self) -> dict[str, str]:
        """The variables that make a program load this machine's driver."""
        return {"LD_LIBRARY_PATH": str(self.library_dir)}

    def snapshot(self, gpu: int = 0) -> Snapshot:
        """The card's timeline, replayed to now."""
        report = ledger.CardReport()
        if not self._ledger.call("snapshot", self._checked(gpu), report):
            raise TimeoutError(f"every observer's seat on simulated GPU {gpu} is taken")
        rows = report.process_rows()
        # A process that died in another namespace keeps the PID under which it was seen alive.
        known = self._pids_by_serial.get(gpu, {})
        pids = self._pids_by_serial[gpu] = {row[0]: row[1] or known.get(row[0], 0) for row in rows}
        processes = [ProcessUse(pids[row[0]], bool(row[2]), *row[3:]) for row in rows]
        return Snapshot(report.now_ns, report.busy_ns, report.used_bytes, processes, report.failed_restores)

    def cgroup_limits(self, gpu: int = 0) -> dict[Path, CgroupLimit]:
        """The limits that were set through NVML, by the path that was given."""
        entries = self._ledger.cgroup_limits(self._checked(gpu))
        return {Path(path): CgroupLimit(soft, hard) for path, soft, hard in entries}

    def advance_clock(self, duration_ns: int = 0) -> None:
        """Stops the machine's clock, if it is running, and moves it on by exactly this much."""
        self._ledger.call("advance_clock", _unsigned(duration_ns))

    def release_clock(self) -> None:
        """Returns the machine to real time."""
        self._ledger.call("release_clock")

    def raise_xid(self, gpu: int, xid: int) -> None:
        """Those that call for a reset (48, 64, 74, 79, 95, 119, 120) also mark the card until `repair`."""
        self._ledger.call("raise_xid", self._checked(gpu), _unsigned(xid))

    def set_lost(self, gpu: int, lost: bool) -> None:
        """Takes the card off the bus, or puts it back. It raises no Xid by itself."""
        self._ledger.call("set_lost", self._checked(gpu), lost)

    def set_ecc_errors(self, gpu: int, count: int) -> None:
        """Sets the count of uncorrectable memory errors. It raises no Xid by itself."""
        self._ledger.call("set_ecc_errors", self._checked(gpu), _unsigned(count))

    def repair(self, gpu: int) -> None:
        """Leaves the card as a reset would: on the bus, with no mark of any fault."""
        self._ledger.call("repair", self._checked(gpu))

    def set_reading(self, gpu: int, name: str, value: int | None) -> None:
        """Fixes what NVML says of one of `ledger.READINGS`. With None it follows the load again."""
        if name not in ledger.READINGS:
            raise InputError(f"{name!r} is not one of the readings {', '.join(ledger.READINGS)}")
        stored = 0 if value is None else _unsigned(value) + 1
        self._ledger.call("set_reading", self._checked(gpu), ledger.READINGS.index(name), stored)

    def set_slowdown(self, gpu: int, reasons: int) -> None:
        """Sets NVML's mask of clock event reasons. Kernels run no slower for it."""
        self._ledger.call("set_slowdown", self._checked(gpu), _unsigned(reasons))

    def unload_driver(self) -> bool:
        """Like rmmod, it fails while any process has CUDA or NVML open."""
        return bool(self._ledger.call("unload_driver"))

    def load_driver(self, version: str = "", mismatched: bool = False) -> None:
        """With `mismatched`, NVML finds that its library is of another version."""
        if not self._ledger.call("load_driver", version.encode(), mismatched):
            raise InputError("the simulated driver is loaded already: unload it first")

    def fail_nvml(self, gpu: int, call: str, code: int) -> None:
        """Makes calls on this card return an NVML error, until the same `call` is given code 0.

        `call` is a key of `NVML_CALL_KINDS`, or the start of a function's name.
        """
        prefix = NVML_CALL_KINDS.get(call, call)
        if not prefix.startswith("nvml"):
            raise InputError(f"{call!r} is neither an NVML function nor one of {', '.join(NVML_CALL_KINDS)}")
        if not self._ledger.call("fail_nvml", self._checked(gpu), prefix.encode(), _unsigned(code)):
            raise InputError(f"simulated GPU {gpu} has too many NVML faults: clear one first")

    def fail_allocations(self, gpu: int, count: int) -> None:
        """The next `count` allocations on the card, by any process, find it out of memory."""
        self._ledger.call("fail_allocations", self._checked(gpu), _unsigned(count))

    def set_allocation_delay(self, seconds: float) -> None:
        self._ledger.call("delay_allocations", _unsigned(round(seconds * 1e9)))

    def set_nvml_delay(self, seconds: float) -> None:
        """Makes NVML calls hang for this long. Setting 0 also frees those that are hanging."""
        self._ledger.call("delay_nvml", _unsigned(round(seconds * 1e9)))

    def set_checkpoint_costs(self, **costs: int) -> None:
        """Changes any fields of `ledger.CheckpointCosts`."""
        stored = self._ledger.call("checkpoint_costs").contents
        for name, value in costs.items():
            if not hasattr(stored, name) or (name.endswith("per_us") and not value):
                raise InputError(f"a checkpoint cannot have {name} of {value}")
            setattr(stored, name, _unsigned(value))

    def fail_checkpoints(self, gpu: int, call: str, fault: str | None) -> None:
        """Makes this checkpoint call fail, hang, crash its process or corrupt its bytes, until it gets
        None."""
        if call not in ledger.CHECKPOINT_CALLS or fault not in ledger.CHECKPOINT_FAULTS:
            raise InputError(f"the checkpoint call {call!r} has no fault {fault!r}")
        codes = ledger.CHECKPOINT_CALLS.index(call), ledger.CHECKPOINT_FAULTS.index(fault)
        self._ledger.call("fail_checkpoints", self._checked(gpu), *codes)

    def _checked(self, gpu: int) -> int:
        if not 0 <= gpu < len(self.uuids):
            raise InputError(f"there is no simulated GPU {gpu}: this machine has {len(self.uuids)}")
        return gpu


def _unsigned(number: int) -> int:
    if number < 0:
        raise InputError(f"{number} cannot be negative")
    return number
