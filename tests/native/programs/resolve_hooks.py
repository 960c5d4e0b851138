"""Says where dlsym and cuGetProcAddress lead, for each row of the hook table that comes as JSON on stdin."""

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path

LEGACY, PER_THREAD = 1, 2


class SymbolInfo(ctypes.Structure):
    _fields_ = (("library", c_char_p), ("base", c_void_p), ("name", c_char_p), ("address", c_void_p))


def owner(address: int | None) -> list[str | None] | None:
    """The library that holds a function, without its version, and the name that it is exported by, if any."""
    info = SymbolInfo()
    if not address or not ctypes.CDLL(None).dladdr(c_void_p(address), byref(info)):
        return None
    # The symbol of a hook spans its entry points, one for each copy of the driver.
    exported = info.name and (info.address == address or b"libfairslice" in info.library)
    return [Path(info.library.decode()).name.partition(".")[0], info.name.decode() if exported else None]


def by_dlsym(library: ctypes.CDLL, symbol: str) -> list[str | None] | None:
    function = getattr(library, symbol, None)
    return function and owner(ctypes.cast(function, c_void_p).value)


def by_proc_address(cuda: ctypes.CDLL, form: str, name: str, version: int, flags: int) -> dict[str, object]:
    function, status = c_void_p(), c_int(-1)
    more = [byref(status)] if form.endswith("_v2") else []
    result = getattr(cuda, form)(name.encode(), byref(function), version, c_uint64(flags), *more)
    return {"result": result, "status": status.value, "owner": owner(function.value)}


def main() -> None:
    cuda, version = ctypes.CDLL("libcuda.so.1"), c_int()
    cuda.cuDriverGetVersion(byref(version))
    answers = {}
    for symbol, name, since in json.loads(input()):
        flags = PER_THREAD if symbol.endswith(("_ptsz", "_ptds")) else LEGACY
        library = ctypes.CDLL("libnvidia-ml.so.1") if symbol.startswith("nvml") else cuda
        answers[symbol] = {"dlsym": by_dlsym(library, symbol)} | {
            form: by_proc_address(cuda, form, name, since, flags)
            for form in ("cuGetProcAddress", "cuGetProcAddress_v2")
        }
    json.dump({"version": version.value, "answers": answers}, sys.stdout)
    print(flush=True)


main()
