"""Starts the CUDA runtime named by the argument, and lists by library the functions that it then points to.

The runtime keeps what it looked up in private variables, so this reads every word of its static data.
"""

import ctypes
import json
import sys
from collections import defaultdict
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path


class SymbolInfo(ctypes.Structure):
    _fields_ = (("library", c_char_p), ("base", c_void_p), ("name", c_char_p), ("address", c_void_p))


def static_words(library):
    """The library's writable mappings, and the nameless one after them, which holds its zeroed data."""
    follows = False
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *name = line.split()
        if "w" in permissions and (name == [library] or (follows and not name)):
            start, end = (int(address, 16) for address in span.split("-"))
            yield from (c_uint64 * ((end - start) // 8)).from_address(start)
        follows = name == [library]


runtime = str(Path(sys.argv[1]).resolve())
ctypes.CDLL(runtime).cudaGetDeviceCount(byref(c_int()))

functions, info, dladdr = defaultdict(list), SymbolInfo(), ctypes.CDLL(None).dladdr
for word in set(static_words(runtime)):
    named = dladdr(c_void_p(word), byref(info)) and info.name
    # The symbol of a hook spans its entry points, one for each copy of the driver.
    if named and (info.address == word or b"libfairslice" in info.library):
        functions[Path(info.library.decode()).name].append(info.name.decode())
print(json.dumps(functions))
