"""The arbiter's end of the interposer's protocol, which `protocol.h` defines."""

import fcntl
import os
import struct
from dataclasses import dataclass

from fairslice.core.gate import Order, Report
from fairslice.core.units import SECOND

SOCKET_NAME = "arbiter.sock"
VERSION = 1

_HELLO, _REPORT, _ORDER, _ALIVE = 1, 2, 3, 4
_WANTS, _BUSY, _PING = 1, 2, 4
_MESSAGE = struct.Struct("=BBHIqq")
_WORD = struct.Struct("=Q")
_COUNTER = struct.Struct("=QQ")
_GPU = struct.Struct("=QQQQ")

MESSAGE_BYTES = _MESSAGE.size
ALIVE = _MESSAGE.pack(VERSION, _ALIVE, 0, 0, 0, 0)


class ProtocolError(Exception):
    """The peer sent something that no interposer sends."""


def _fields(data: bytes, expected_kind: int) -> tuple[int, int, int]:
    if len(data) != MESSAGE_BYTES:
        raise ProtocolError(f"a message of {len(data)} bytes")
    version, kind, state, serial, work_ns, _ = _MESSAGE.unpack(data)
    if (version, kind) != (VERSION, expected_kind):
        raise ProtocolError(f"a message of version {version} and kind {kind}")
    return state, serial, work_ns


def check_hello(data: bytes) -> None:
    _fields(data, _HELLO)


def parse_report(data: bytes) -> tuple[Report, bool]:
    """The report, and whether it asks for a sign of life."""
    flags, serial, work_ns = _fields(data, _REPORT)
    remaining_ns = min(max(work_ns, 0), 3600 * SECOND)
    return Report(serial, bool(flags & _WANTS), bool(flags & _BUSY), remaining_ns), bool(flags & _PING)


def pack_order(order: Order) -> bytes:
    return _MESSAGE.pack(VERSION, _ORDER, order.gate, order.serial, order.window_ns, order.idle_ns)


@dataclass(frozen=True)
class GpuStatus:
    used_bytes: int
    refused_bytes: int
    new_refusals: int


class StatusPage:
    """A process's `struct status`. It is read, never mapped: its owner could shrink it under us."""

    def __init__(self, fd: int) -> None:
        try:
            # Only files in memory have seals. A read of any other kind might block.
            fcntl.fcntl(fd, fcntl.F_GET_SEALS)
        except OSError:
            raise ProtocolError("a status page that is not in memory") from None
        self._fd = fd

    def collect(self, gpu_count: int) -> tuple[int, list[GpuStatus]]:
        """The unarbitrated time since the last collection, and the state of each GPU."""
        size = _COUNTER.size + gpu_count * _GPU.size
        try:
            page = os.pread(self._fd, size, 0)
            if len(page) < size:
                return 0, []
            gpus = []
            for offset in range(_COUNTER.size, size, _GPU.size):
                used_bytes, refused_bytes, _, _ = _GPU.unpack_from(page, offset)
                gpus.append(GpuStatus(used_bytes, refused_bytes, self._take(page, offset + 2 * _WORD.size)))
            return self._take(page, 0), gpus
        except OSError:
            return 0, []

    def _take(self, page: bytes, offset: int) -> int:
        total, collected = _COUNTER.unpack_from(page, offset)
        if total <= collected:
            return 0
        os.pwrite(self._fd, _WORD.pack(total), offset + _WORD.size)
        return int(total - collected)

    def close(self) -> None:
        os.close(self._fd)
