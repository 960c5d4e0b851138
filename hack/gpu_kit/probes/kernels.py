"""Kernels that run on a card, and that the simulated GPU knows by their names and parameters."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_uint32, c_uint64, c_void_p
from functools import partial

from fairslice.doctor.gpu import cuda
from fairslice.sim.workload import Gpu

_PREAMBLE = """
.version 6.3
.target sm_50
.address_size 64
"""
_FIND_OWN_WORD = """
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %thread, %block, %width, %thread;
    ld.param.u64 %address, [words];
    mad.wide.u32 %address, %thread, 4, %address;
"""
# `wait` ends when the host raises the flag, or at the time-out. `add_one` is an ordinary kernel.
# `spin_reading` has a fixed amount of work, which a neighbour can slow: each thread reads its own word from
# the shared cache, once for each 256 ns that is asked for.
PTX = (
    _PREAMBLE
    + """
.visible .entry wait(.param .u64 flag, .param .u64 timeout_ns)
{
    .reg .pred %waiting;
    .reg .u32 %value;
    .reg .u64 %address, %until_ns, %now_ns;

    ld.param.u64 %address, [flag];
    ld.param.u64 %until_ns, [timeout_ns];
    mov.u64 %now_ns, %globaltimer;
    add.u64 %until_ns, %until_ns, %now_ns;
again:
    ld.volatile.u32 %value, [%address];
    mov.u64 %now_ns, %globaltimer;
    setp.eq.u32 %waiting, %value, 0;
    setp.lt.and.u64 %waiting, %now_ns, %until_ns, %waiting;
    @%waiting bra again;
    ret;
}

.visible .entry add_one(.param .u64 words)
{
    .reg .u32 %block, %width, %thread, %value;
    .reg .u64 %address;

    FIND_OWN_WORD
    ld.u32 %value, [%address];
    add.u32 %value, %value, 1;
    st.u32 [%address], %value;
    ret;
}

.visible .entry spin_reading(.param .u64 duration_ns, .param .u64 words)
{
    .reg .pred %unfinished;
    .reg .u32 %block, %width, %thread;
    .reg .u64 %address;
    .reg .s64 %left_ns, %value;

    FIND_OWN_WORD
    ld.param.s64 %left_ns, [duration_ns];
again:
    ld.volatile.u32 %thread, [%address];
    cvt.s64.u32 %value, %thread;
    and.b64 %value, %value, 1;
    sub.s64 %left_ns, %left_ns, %value;
    sub.s64 %left_ns, %left_ns, 256;
    setp.gt.s64 %unfinished, %left_ns, 0;
    @%unfinished bra again;
    ret;
}

.visible .entry empty()
{
    ret;
}
""".replace("FIND_OWN_WORD", _FIND_OWN_WORD)
).encode()
_DEVICE_MAP = 2


def empty_kernels(count: int) -> tuple[bytes, list[bytes]]:
    """An image of this many kernels, and their names."""
    names = [f"empty_{number}" for number in range(count)]
    image = _PREAMBLE + "".join(f".visible .entry {name}() {{ ret; }}\n" for name in names)
    return image.encode(), [name.encode() for name in names]


class Kernels(Gpu):
    """Each kernel is launched once at the start, since a load may have to wait for a `wait` that runs."""

    def __init__(self) -> None:
        super().__init__()
        module = cuda.create(self, "cuModuleLoadData", PTX)
        self._wait, self._add_one, self._read, self.empty = (
            cuda.create(self, "cuModuleGetFunction", module, name)
            for name in (b"wait", b"add_one", b"spin_reading", b"empty")
        )
        pinned = cuda.create(self, "cuMemHostAlloc", c_size_t(4), _DEVICE_MAP)
        self._flag = c_uint32.from_address(pinned.value or 0)
        self._flag_on_card = cuda.create(self, "cuMemHostGetDevicePointer_v2", pinned, 0).value or 0
        self.stream = self.new_stream()
        self.launch(0, self.stream)
        self.launcher(self.empty, self.stream)()
        self.add_one(words := self.take(4096), 1)
        self.read(self.stream, words, 1, 0)
        self.wait(self.stream, 0)
        self.synchronize()

    def take(self, size_bytes: int) -> int:
        return cuda.create(self, "cuMemAlloc_v2", c_size_t(size_bytes)).value or 0

    def launcher(self, kernel: c_void_p, stream: c_void_p) -> Callable[[], None]:
        """For a kernel of one thread and no parameters."""
        return partial(self.call, "cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, None, None)

    def wait(self, stream: c_void_p, timeout_ns: int) -> None:
        """Holds up the stream until `release`. A `wait` that was released must have ended first."""
        self._flag.value = 0
        self._launch(self._wait, 1, 1, stream, self._flag_on_card, timeout_ns)

    def release(self) -> None:
        self._flag.value = 1

    def add_one(self, address: int, blocks: int) -> None:
        """To 1024 words for each block."""
        self._launch(self._add_one, blocks, 1024, self.stream, address)

    def read(self, stream: c_void_p, address: int, blocks: int, duration_ns: int) -> None:
        """Reads 1024 words for each block again and again. On a card the duration is only rough."""
        self._launch(self._read, blocks, 1024, stream, duration_ns, address)

    def finish(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def new_event(self) -> c_void_p:
        return cuda.create(self, "cuEventCreate", 0)

    def record(self, event: c_void_p) -> None:
        self.call("cuEventRecord", event, self.stream)

    def elapsed_ns(self, begin: c_void_p, end: c_void_p) -> float:
        milliseconds = c_float()
        self.call("cuEventElapsedTime", byref(milliseconds), begin, end)
        return milliseconds.value * 1e6

    def _launch(self, kernel: c_void_p, blocks: int, threads: int, stream: c_void_p, *numbers: int) -> None:
        values = [c_uint64(number) for number in numbers]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, None)
