"""The arbiter's end of the interposer's protocol, which `protocol.h` defines."""

import contextlib
import fcntl
import math
import operator
import os
import re
import struct
from dataclasses import dataclass

from fairslice.core.arbitration.protocol import KernelTotals, Order, ProcessReport, Progress
from fairslice.core.elastic.processes import ProcessMemory
from fairslice.core.requests.request import MAX_GPUS_PER_CONTAINER
from fairslice.core.tenants.usage import KERNEL_BOUNDS_NS, NO_DURATIONS, NO_TRAITS, Histogram, Traits, Usage
from fairslice.core.units import SECOND
from fairslice.service import linux

SOCKET_NAME = "arbiter.sock"

_HELLO, _REPORT, _ORDER, _ALIVE, _OBSERVED, _REFUSED, _LIMITS, _MEMORY = range(1, 9)
_WANTS, _BUSY, _PING, _STUCK = 1, 2, 4, 8
_SHARED = 0x100
_MPS_CLIENT = 1
_MESSAGE = struct.Struct("=BBHIqq")

_PROGRESS = struct.Struct("=q40xq")
_BESIDE = struct.Struct("=32xqq")
_TRAITS_FROM = 2 + len(KERNEL_BOUNDS_NS) + 1  # among the sums
_SUMS = struct.Struct(f"={_TRAITS_FROM + 4 + MAX_GPUS_PER_CONTAINER}Q")
_LEVELS = struct.Struct("=6Q")
_TOTAL_AT = _PROGRESS.size
_COLLECTED_AT = _TOTAL_AT + _SUMS.size
_GPUS_AT = _COLLECTED_AT + _SUMS.size
_PEAK_CONTEXTS = struct.Struct(f"={MAX_GPUS_PER_CONTAINER}Q")
_PEAK_CONTEXTS_AT = _GPUS_AT + MAX_GPUS_PER_CONTAINER * _LEVELS.size
_WORKED = struct.Struct(f"={MAX_GPUS_PER_CONTAINER}Q")
_WORKED_AT = _PEAK_CONTEXTS_AT + _PEAK_CONTEXTS.size
_BY_DRIVER_AT = _WORKED_AT + _WORKED.size
_ELASTIC = struct.Struct("=QQqIII52s")
_ELASTIC_AT = _BY_DRIVER_AT + MAX_GPUS_PER_CONTAINER


def _version_of(kind: int) -> int:
    return 1 if kind < _LIMITS else 2


def _pack(kind: int, state: int = 0, serial: int = 0, amount: int = 0, idle_ns: int = 0) -> bytes:
    return _MESSAGE.pack(_version_of(kind), kind, state, serial, amount, idle_ns)


MESSAGE_BYTES = _MESSAGE.size
ALIVE, LIMITS = _pack(_ALIVE), _pack(_LIMITS)


class ProtocolError(Exception):
    """The peer sent something that no interposer sends."""


@dataclass(frozen=True, slots=True)
class ProcessMessage:
    report: ProcessReport | None = None
    ping: bool = False
    is_of_memory: bool = False  # with neither this nor a report, it says that it was refused memory


def _fields(data: bytes, *kinds: int) -> tuple[int, int, int, int, int]:
    if len(data) != MESSAGE_BYTES:
        raise ProtocolError(f"a message of {len(data)} bytes")
    version, kind, state, serial, amount, idle_ns = _MESSAGE.unpack(data)
    if version != _version_of(kind) or kind not in kinds:
        raise ProtocolError(f"a message of version {version} and kind {kind}")
    return kind, state, serial, amount, idle_ns


def parse_hello(data: bytes) -> tuple[bool, int]:
    """Whether the process is an MPS client, and the latest version that it speaks."""
    _, flags, version, *_ = _fields(data, _HELLO)
    return bool(flags & _MPS_CLIENT), max(version, 1)


def parse(data: bytes) -> ProcessMessage:
    kind, flags, serial, work_ns, idle_ns = _fields(data, _REPORT, _REFUSED, _MEMORY)
    if kind != _REPORT:
        return ProcessMessage(is_of_memory=kind == _MEMORY)
    remaining_ns = min(max(work_ns, 0), 3600 * SECOND)
    wants, busy, stuck = bool(flags & _WANTS), bool(flags & _BUSY), bool(flags & _STUCK)
    return ProcessMessage(
        ProcessReport(serial, wants, busy, remaining_ns, stuck, max(idle_ns, 0)), bool(flags & _PING)
    )


def pack_order(order: Order) -> bytes:
    state = order.gate | _SHARED * order.shared
    return _pack(_ORDER, state, order.serial, order.window_ns, order.idle_ns)


def pack_observed(gpu: int, used_bytes: int) -> bytes:
    return _pack(_OBSERVED, gpu, 0, min(used_bytes, 2**63 - 1), 0)


class StatusPage:
    """A process's `struct status`. It is read, never mapped: its owner could shrink it under us."""

    def __init__(self, fd: int) -> None:
        try:
            # Only files in memory have seals. A read of any other kind might block.
            fcntl.fcntl(fd, linux.F_GET_SEALS)
        except OSError:
            raise ProtocolError("a status page that is not in memory") from None
        self._fd = fd
        self._worked_ns = (0,) * MAX_GPUS_PER_CONTAINER

    def progress(self) -> Progress:
        return Progress(*_PROGRESS.unpack(self._read(_PROGRESS.size)))

    def kernel_totals(self) -> KernelTotals:
        page = self._read(_COLLECTED_AT)
        _, _, *counts, sized_ns, filled_ns = _SUMS.unpack_from(page, _TOTAL_AT)[: _TRAITS_FROM + 2]
        beside_ns, beside_alone_ns = _BESIDE.unpack_from(page)
        return KernelTotals(sized_ns, filled_ns, beside_ns, beside_alone_ns, sum(counts))

    def backlog_ns(self) -> int:
        """GPU time used outside turns that no arbiter has collected."""
        page = self._read(_GPUS_AT)
        return int(_SUMS.unpack_from(page, _TOTAL_AT)[0] - _SUMS.unpack_from(page, _COLLECTED_AT)[0])

    def unseen_bytes(self, gpu: int) -> int:
        at = _GPUS_AT + gpu * _LEVELS.size
        return int(_LEVELS.unpack_from(self._read(at + _LEVELS.size), at)[2])

    def collect(self, gpu_count: int) -> list[Usage]:
        """For each GPU, the levels now and the sums since the last collection."""
        page = self._read(_BY_DRIVER_AT + MAX_GPUS_PER_CONTAINER)
        peak_contexts = _PEAK_CONTEXTS.unpack_from(page, _PEAK_CONTEXTS_AT)
        running_ns, sums = max(0, _PROGRESS.unpack_from(page)[1]), self._take_sums(page)
        (gpu_ns, kernel_ns, *counts), refusals = sums[:_TRAITS_FROM], sums[-MAX_GPUS_PER_CONTAINER:]
        by_driver = [count if page[_BY_DRIVER_AT + gpu] else 0 for gpu, count in enumerate(refusals)]
        refusals = tuple(map(operator.sub, refusals, by_driver))
        traits = sums[_TRAITS_FROM:-MAX_GPUS_PER_CONTAINER]
        kernels = Histogram(tuple(counts), kernel_ns) if any(counts) else NO_DURATIONS
        return [
            Usage(
                gpu_ns=gpu_ns,
                kernels=kernels,
                refusals=refusals[gpu],
                driver_refusals=by_driver[gpu],
                traits=Traits(*traits) if any(traits) else NO_TRAITS,
                refused_bytes=refused if refusals[gpu] else 0,
                used_at_refusal_bytes=used_at_refusal if refusals[gpu] else 0,
                peak_bytes=peak,
                peak_context_bytes=peak_contexts[gpu],
                used_bytes=used + unseen,
                unseen_bytes=unseen,
                context_bytes=contexts,
                running_ns=running_ns,
            )
            for gpu, (used, contexts, unseen, peak, refused, used_at_refusal) in enumerate(
                _LEVELS.iter_unpack(page[_GPUS_AT : _GPUS_AT + gpu_count * _LEVELS.size])
            )
        ]

    def memory(self, pid: int, gpu_count: int, version: int) -> ProcessMemory:
        """The state is read first: what it had taken by a revision is then among its bytes."""
        *numbers, name = _ELASTIC.unpack_from(self._read(_ELASTIC_AT + _ELASTIC.size), _ELASTIC_AT)
        levels = _LEVELS.iter_unpack(self._read(_GPUS_AT + gpu_count * _LEVELS.size)[_GPUS_AT:])
        process = ProcessMemory(pid, tuple(used + unseen for used, _, unseen, *_ in levels))
        if version < 2:
            return process
        call = re.match(rb"[\w ]+", name)  # the tenant can write anything there
        return ProcessMemory._make((*process[:2], *numbers, call[0].decode() if call else ""))

    def take_work_ns(self) -> list[float]:
        """Its work on each GPU since the last call. A page that is too short to say sets no bound."""
        if os.fstat(self._fd).st_size < _WORKED_AT + _WORKED.size:
            return [math.inf] * MAX_GPUS_PER_CONTAINER
        before, page = self._worked_ns, self._read(_WORKED_AT + _WORKED.size)
        self._worked_ns = _WORKED.unpack_from(page, _WORKED_AT)
        return [max(0, now - then) for now, then in zip(self._worked_ns, before, strict=True)]

    def close(self) -> None:
        os.close(self._fd)

    def _read(self, size: int) -> bytes:
        try:
            return os.pread(self._fd, size, 0).ljust(size, b"\0")
        except OSError:
            return bytes(size)

    def _take_sums(self, page: bytes) -> tuple[int, ...]:
        total, collected = page[_TOTAL_AT:_COLLECTED_AT], page[_COLLECTED_AT:_GPUS_AT]
        with contextlib.suppress(OSError):
            if total != collected:
                os.pwrite(self._fd, total, _COLLECTED_AT)
                pairs = zip(_SUMS.unpack(total), _SUMS.unpack(collected), strict=True)
                return tuple(max(0, now - before) for now, before in pairs)
        return _SUMS.unpack(bytes(_SUMS.size))
