"""The interposer tells a function's ABIs apart by comparing the driver's pointers for them."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.gpu.probe import Steps, step_together
from fairslice.doctor.report import Finding, Verdict

LEGACY, PER_THREAD = 1, 2

# Names that stand for several hooked functions: each row selects one whose signature or stream 0 differs.
ABIS = (
    ("cuGetProcAddress", 11030, LEGACY),
    ("cuGetProcAddress", 12000, LEGACY),
    ("cuCtxCreate", 3020, LEGACY),
    ("cuCtxCreate", 11040, LEGACY),
    ("cuCtxCreate", 12050, LEGACY),
    *(
        (name, version, flags)
        for name, version in (
            ("cuLaunchKernel", 7000),
            ("cuLaunchKernelEx", 11060),
            ("cuLaunchCooperativeKernel", 9000),
            ("cuGraphLaunch", 10000),
            ("cuMemAllocAsync", 11020),
            ("cuMemAllocFromPoolAsync", 11020),
            ("cuMemFreeAsync", 11020),
        )
        for flags in (LEGACY, PER_THREAD)
    ),
)


def check(harness: Harness) -> Iterator[Finding]:
    bare, tenant = step_together([harness.bare(look_up), harness.tenant(look_up)])
    yield judge({abi: each["pointers"] for abi, each in bare.items()}, tenant)


def judge(pointers: dict[str, list[int]], seen_by_tenant: dict[str, dict[str, object]]) -> Finding:
    if not pointers:
        return Finding("lookups", Verdict.SKIP, "The driver is older than cuGetProcAddress (CUDA 11.3).")
    firsts = [each[0] for each in pointers.values()]
    faults = {
        "unsteady": [abi for abi, each in pointers.items() if len(set(each)) > 1],
        "indistinct": [abi for abi, each in pointers.items() if firsts.count(each[0]) > 1],
        "unhooked": [abi for abi, each in seen_by_tenant.items() if not each["hooked"]],
    }
    told = "; ".join(f"{fault}: {', '.join(abis)}" for fault, abis in faults.items() if abis)
    summary = f"Each of {len(pointers)} ABIs has one pointer of its own, and a tenant gets the hook for each."
    return Finding("lookups", Verdict.of(not told), f"Pointers are {told}." if told else summary, faults)


def look_up() -> Steps:
    cuda, newest = ctypes.CDLL("libcuda.so.1"), c_int()
    cuda.cuInit(0)
    cuda.cuDriverGetVersion(byref(newest))

    def pointer(name: str, version: int, flags: int) -> int | None:
        found = c_void_p()
        cuda.cuGetProcAddress(name.encode(), byref(found), version, c_uint64(flags))
        return found.value

    answers = {}
    for name, version, flags in ABIS if hasattr(cuda, "cuGetProcAddress") else ():
        if version <= newest.value:
            pointers = [pointer(name, version, flags) for _ in range(3)]
            label = f"{name} {version}" + (" per-thread" if flags == PER_THREAD else "")
            answers[label] = {"pointers": pointers, "hooked": b"libfairslice" in _library_of(pointers[0])}
    yield answers


def _library_of(address: int | None) -> bytes:
    info = (c_char_p * 4)()  # a Dl_info, which begins with the library's path
    ctypes.CDLL(None).dladdr(c_void_p(address), info)
    return info[0] or b""
