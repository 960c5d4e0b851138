"""The quota holds for code that is loaded so as not to see preloaded libraries, and its isolation stays."""

import ctypes
import os
import shutil
from ctypes import c_bool, c_int64, c_void_p
from pathlib import Path

import pytest

from fairslice.sim.machine.ledger import LIBRARIES
from hack.bench.quota import close
from tests.native.interposer.rig import ROOM_BYTES

ROUTES = ["call", "data", "dlsym", "dlsym-default", "cuGetProcAddress"]
NAMESPACES = {"dlmopen": -1, "dlmopen-deeply": 0}  # a new one, and the program's own
DEEPLY = os.RTLD_LAZY | os.RTLD_DEEPBIND
LIBRARY = ("-shared", "-Wl,--no-as-needed")


def load(how, name, flags=os.RTLD_LAZY):
    """ctypes would add RTLD_NOW by itself."""
    loader = ctypes.CDLL(None)
    loader.dlopen.restype = loader.dlmopen.restype = c_void_p
    arguments = name.encode(), flags if how == "dlmopen" else flags | os.RTLD_DEEPBIND
    if how in NAMESPACES:
        return ctypes.CDLL(name, handle=loader.dlmopen(ctypes.c_long(NAMESPACES[how]), *arguments))
    return ctypes.CDLL(name, handle=loader.dlopen(*arguments))


def load_through(opener, name, flags):
    opener.open_library.restype = c_void_p
    handle = opener.open_library(name.encode(), flags)
    assert handle
    return ctypes.CDLL(name, handle=handle)


def filled(library, route="call"):
    library.fill.restype = c_int64
    return library.fill(route.encode())


@pytest.fixture(params=["lazy", "now"])
def plugin(build, request):
    """Its imports are bound at their first call, or else at once and then made read-only."""
    return build("plugin", *LIBRARY, f"-Wl,-z,{request.param}", str(LIBRARIES / "libcuda.so.1"))


@pytest.fixture(params=["RTLD_DEEPBIND", *NAMESPACES])
def how(request):
    return request.param


def load_and_fill(machine, how, path, route="call"):
    return filled(load(how, path), route)


def test_the_quota_holds_by_every_route_from_an_isolated_library(tenant, how, plugin):
    granted = {route: tenant.run(load_and_fill, how, plugin, route) for route in ROUTES}
    assert granted == dict.fromkeys(ROUTES, ROOM_BYTES)


def test_it_holds_for_what_an_isolated_library_depends_on(tenant, build, how, plugin):
    assert tenant.run(load_and_fill, how, build("opener", *LIBRARY, plugin)) == ROOM_BYTES


def test_it_holds_for_a_library_that_is_found_by_its_bare_name(tenant, how, plugin):
    folders = f"{Path(plugin).parent}:{tenant.environment['LD_LIBRARY_PATH']}"
    process = tenant.process(LD_LIBRARY_PATH=folders)
    assert process.call(load_and_fill, None, how, Path(plugin).name) == ROOM_BYTES
    process.exit()


def fill_at_second_hand(machine, how, opener, path):
    return filled(load_through(load(how, opener), path, os.RTLD_LAZY if how == "dlmopen" else DEEPLY))


def test_it_holds_for_what_an_isolated_library_loads(tenant, build, how, plugin):
    assert tenant.run(fill_at_second_hand, how, build("opener", *LIBRARY), plugin) == ROOM_BYTES


def load_twice_and_fill(machine, how, path):
    first = load(how, path)
    assert first.is_isolated
    close(first)
    assert path not in Path("/proc/self/maps").read_text()
    return filled(load(how, path))


def test_it_holds_for_a_library_that_is_loaded_again(tenant, how, plugin):
    assert tenant.run(load_twice_and_fill, how, plugin) == ROOM_BYTES


def fill_with_no_handle(machine, path):
    load("RTLD_DEEPBIND", path, os.RTLD_LAZY | os.RTLD_GLOBAL)
    return filled(ctypes.CDLL(None))


def test_it_holds_for_a_library_whose_handle_is_never_used(tenant, plugin):
    assert tenant.run(fill_with_no_handle, plugin) == ROOM_BYTES


def fill_from_the_opener_s_folder(machine, opener, name, flags):
    return filled(load_through(ctypes.CDLL(opener), name, flags))


@pytest.mark.parametrize("name", ["beside.so", "$ORIGIN/beside.so"])
@pytest.mark.parametrize("flags", [os.RTLD_LAZY, DEEPLY], ids=["plainly", "deeply"])
def test_a_library_is_still_sought_along_its_opener_s_path(tenant, build, plugin, tmp_path, name, flags):
    opener = shutil.copy(build("opener", *LIBRARY, "-Wl,-rpath,$ORIGIN"), tmp_path)
    shutil.copy(plugin, tmp_path / "beside.so")
    assert tenant.run(fill_from_the_opener_s_folder, str(opener), name, flags) == ROOM_BYTES


def surroundings(machine, how, path):
    library = load(how, path)
    library.is_isolated.restype = library.is_told_of_a_miss.restype = c_bool
    misses = [library.is_told_of_a_miss(symbol) for symbol in (b"no_such_thing", b"cuMemAlloc_v2", b"puts")]
    maps = Path("/proc/self/maps").read_text().splitlines()
    return library.is_isolated(), misses, [line.split()[1:3] for line in maps if line.endswith(path)]


def test_an_isolated_library_keeps_its_own_symbols_errors_and_page_protections(tenant, how, plugin):
    bare = tenant.process(LD_PRELOAD="").call(surroundings, None, how, plugin)
    assert bare[:2] == (True, [True, True, False])
    assert tenant.run(surroundings, how, plugin) == bare
