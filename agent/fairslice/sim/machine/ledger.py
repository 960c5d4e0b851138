"""Bindings to the simulated GPU's control library, so that only C knows the ledger's layout and rules."""

import ctypes
import errno
import functools
import os
import struct
import weakref
from collections.abc import Iterator
from ctypes import c_bool, c_char, c_char_p, c_int, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from fairslice.core.errors import InputError

LIBRARIES = Path(__file__).resolve().parents[2] / "_native/simgpu"

MAX_CARDS = 16
MAX_NAME_BYTES = 63
READINGS = ("celsius", "milliwatts", "busy_percent", "memory_percent")
CHECKPOINT_CALLS = ("lock", "checkpoint", "restore", "unlock")
CHECKPOINT_FAULTS = (None, "fail", "hang", "crash", "corrupt")
_MAX_CGROUP_LIMITS = 128
_PROCESS_FIELDS = 13  # a serial, then those of a ProcessUse
_MAX_REPORTED_PROCESSES = 256 + 1024  # the departed and the living


class CardSpec(ctypes.Structure):
    _fields_ = (
        ("memory_bytes", c_uint64),
        ("reserved_bytes", c_uint64),
        ("context_bytes", c_uint64),
        ("minor", c_uint8),
        ("numa_node", c_uint8),
        ("nvlink_group", c_uint8),
        ("clique", c_uint8),
        ("mig", c_uint16),
        ("cgroup_limits", c_uint16),
        ("instance_id", c_uint16),
        ("parent", c_uint16),
        ("sevenths", c_uint16),
        ("capability", c_uint16),
        ("uuid", c_uint8 * 16),
        ("name", c_char * (MAX_NAME_BYTES + 1)),
    )


class CheckpointCosts(ctypes.Structure):
    _fields_ = (
        ("latency_ns", c_uint64),
        ("out_bytes_per_us", c_uint64),
        ("in_bytes_per_us", c_uint64),
        ("nvml_lag_ns", c_uint64),
        ("touches_pages", c_uint64),
    )


class CardReport(ctypes.Structure):
    _fields_ = (
        ("now_ns", c_uint64),
        ("busy_ns", c_uint64),
        ("used_bytes", c_uint64),
        ("failed_restores", c_uint64),
        ("process_count", c_uint64),
        ("processes", c_uint64 * (_PROCESS_FIELDS * _MAX_REPORTED_PROCESSES)),
    )

    def process_rows(self) -> list[tuple[int, ...]]:
        row = struct.Struct(f"{_PROCESS_FIELDS}Q")
        return list(row.iter_unpack(ctypes.string_at(self.processes, self.process_count * row.size)))


# The result, then the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "format": (c_int, c_int, c_void_p, c_uint32),
    "open": (c_void_p, c_char_p),
    "close": (None, c_void_p),
    "describe": (c_uint32, c_void_p, c_void_p),
    "snapshot": (c_bool, c_void_p, c_uint32, ctypes.POINTER(CardReport)),
    "cgroup_limit": (c_char_p, c_void_p, c_uint32, c_uint32, c_void_p),
    "advance_clock": (None, c_void_p, c_uint64),
    "release_clock": (None, c_void_p),
    "raise_xid": (None, c_void_p, c_uint32, c_uint32),
    "set_lost": (None, c_void_p, c_uint32, c_bool),
    "set_ecc_errors": (None, c_void_p, c_uint32, c_uint64),
    "repair": (None, c_void_p, c_uint32),
    "set_reading": (None, c_void_p, c_uint32, c_uint32, c_uint64),
    "set_slowdown": (None, c_void_p, c_uint32, c_uint64),
    "unload_driver": (c_bool, c_void_p),
    "load_driver": (c_bool, c_void_p, c_char_p, c_bool),
    "fail_nvml": (c_bool, c_void_p, c_uint32, c_char_p, c_uint32),
    "fail_allocations": (None, c_void_p, c_uint32, c_uint32),
    "delay_allocations": (None, c_void_p, c_uint64),
    "delay_nvml": (None, c_void_p, c_uint64),
    "checkpoint_costs": (ctypes.POINTER(CheckpointCosts), c_void_p),
    "fail_checkpoints": (None, c_void_p, c_uint32, c_uint32, c_uint32),
}


@functools.cache
def _function(name: str) -> Any:
    # PyDLL keeps the interpreter's lock during a call: the library takes one caller at a time.
    function = ctypes.PyDLL(str(LIBRARIES / "libsimgpu-control.so"), use_errno=True)[f"simgpu_{name}"]
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function


def format_ledger(path: Path, specs: list[CardSpec]) -> None:
    with path.open("wb") as file:
        if error := _function("format")(file.fileno(), (CardSpec * len(specs))(*specs), len(specs)):
            raise OSError(error, os.strerror(error), str(path))


class Ledger:
    """An open ledger. It is closed when the last reference goes."""

    def __init__(self, path: Path) -> None:
        self._handle = _function("open")(bytes(path))
        if not self._handle:
            error = ctypes.get_errno()
            cause = "not a ledger of this version" if error == errno.EPROTO else os.strerror(error)
            raise InputError(f"cannot open the simulated machine at {path}: {cause}")
        weakref.finalize(self, _function("close"), self._handle)

    def call(self, name: str, *arguments: object) -> Any:
        return _function(name)(self._handle, *arguments)

    def cgroup_limits(self, gpu: int) -> Iterator[tuple[str, int, int]]:
        limits = (c_uint64 * 2)()
        for index in range(_MAX_CGROUP_LIMITS):
            if path := self.call("cgroup_limit", gpu, index, limits):
                yield os.fsdecode(path), limits[0], limits[1]

    def specs(self) -> list[CardSpec]:
        specs = (CardSpec * MAX_CARDS)()
        return list(specs[: self.call("describe", specs)])
