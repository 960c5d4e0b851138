"""The interposer over NVIDIA's own libraries, as far as they work with no card beneath them."""

import json
import os
import re
import sys
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import pytest

from hack.cluster.tools import CACHE
from tests.native.elf import INTERPOSER, exports
from tests.native.tools import PROGRAMS, hook_table, unavailable

pytestmark = pytest.mark.slow

DRIVERS = {"old": "old/usr/lib/x86_64-linux-gnu/nvidia/current", "new": "new/cuda-compat"}
LOOK_UPS = ("cuGetProcAddress", "cuGetProcAddress_v2")
NVML_HOOKS = ("nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2")
NOT_INITIALIZED, INSUFFICIENT_DRIVER, NO_DEVICE = 3, 35, 100
HOOKS = {symbol for kind, symbol, _ in hook_table() if kind != "USES"}
# Each symbol, the name that cuGetProcAddress knows it by, and the version of CUDA that brought it.
ROWS = [(symbol, re.sub(r"(_v\d)?(_pt..)?$", "", symbol), version) for _, symbol, version in hook_table()]


@dataclass
class Driver:
    node: object
    folder: Path

    def run(self, program, *arguments, question=None):
        """What a program says on the bare driver, and what it says as a tenant. It must end well."""
        command = ("env", f"LD_LIBRARY_PATH={self.folder}", "CUDA_VISIBLE_DEVICES=", sys.executable, "-I")
        command += tuple(map(str, (program, *arguments)))
        answers = []
        for each in (self.node.bare(*command), self.node.tenant("--memory 2Gi", *command)):
            said, _ = each.communicate(json.dumps(question))
            assert each.returncode == 0
            answers.append(json.loads(said))
        return answers


@pytest.fixture(params=DRIVERS)
def driver(request, node):
    folder = CACHE / "nvidia" / DRIVERS[request.param]
    if not (folder / "libcuda.so.1").exists():
        unavailable(f"{folder} is absent: run hack/install-nvidia-libraries")
    return Driver(node, folder)


@pytest.fixture(params=["nvidia-cuda-runtime-cu12", "nvidia-cuda-runtime"])
def runtime(request):
    files = distribution(request.param).files
    return next(file.locate() for file in files if file.name.startswith("libcudart.so"))


def hooked(owner):
    """Where a tenant must be led, given where the bare driver leads."""
    return ["libfairslice", owner[1]] if owner and owner[1] in {*HOOKS, *NVML_HOOKS} else owner


def test_the_driver_has_each_row_of_the_table_from_its_version_on_and_a_tenant_gets_the_hook(driver):
    bare, tenant = driver.run(PROGRAMS / "resolve_hooks.py", question=ROWS)

    assert 12000 <= bare["version"] == tenant["version"]
    for symbol, _, version in ROWS:
        real, seen = bare["answers"][symbol], tenant["answers"][symbol]
        if version <= bare["version"]:
            assert [real["dlsym"], *(real[form]["owner"] for form in LOOK_UPS)] == [["libcuda", symbol]] * 3
        else:
            assert real["dlsym"] is None, symbol
        # For a version beyond its own a driver gives an older ABI, or an error. A tenant gets the same.
        assert seen["dlsym"] == hooked(real["dlsym"]), symbol
        for form in LOOK_UPS:
            assert seen[form] == real[form] | {"owner": hooked(real[form]["owner"])}, symbol


@pytest.mark.parametrize(("driver", "lacks_some"), [("old", True), ("new", False)], indirect=["driver"])
def test_the_new_driver_has_every_hook_and_the_old_one_does_not(driver, lacks_some):
    """A hook for a CUDA that is newer than both would never be tried: install a newer driver with it."""
    bare, _ = driver.run(PROGRAMS / "resolve_hooks.py", question=[])
    assert any(version > bare["version"] for _, _, version in ROWS) == lacks_some


@pytest.mark.parametrize("driver", ["old"], indirect=True)
def test_a_tenant_gets_the_hooks_of_nvml(driver):
    bare, tenant = driver.run(PROGRAMS / "resolve_hooks.py", question=[(n, n, 0) for n in NVML_HOOKS])

    assert {name for name in exports(INTERPOSER) if name.startswith("nvml")} == set(NVML_HOOKS)
    for name in NVML_HOOKS:
        assert bare["answers"][name]["dlsym"] == ["libnvidia-ml", name]
        assert tenant["answers"][name]["dlsym"] == ["libfairslice", name]


def test_each_hook_gives_the_drivers_own_error_where_there_is_no_card(driver):
    bare, tenant = driver.run(PROGRAMS / "call_hooks.py", question=sorted(HOOKS - set(LOOK_UPS)))

    assert bare["cuMemAlloc_v2"] == bare["cuLaunchKernel"] == NOT_INITIALIZED
    assert tenant == bare


def test_the_runtime_answers_the_same_with_and_without_the_interposer(driver, runtime):
    bare, tenant = driver.run(PROGRAMS / "call_runtime.py", runtime)

    too_old = bare["driver_version"] // 1000 < int(runtime.name.split(".")[2])
    assert bare["results"]["cudaMalloc"] == (INSUFFICIENT_DRIVER if too_old else NO_DEVICE)
    assert tenant == bare


@pytest.mark.parametrize(
    ("driver", "runtime"),
    [
        ("old", "nvidia-cuda-runtime-cu12"),
        ("new", "nvidia-cuda-runtime-cu12"),
        ("new", "nvidia-cuda-runtime"),
    ],
    indirect=True,
)
@pytest.mark.parametrize("mode", [os.RTLD_LOCAL, os.RTLD_DEEPBIND], ids=["plainly", "deeply"])
def test_the_runtime_is_handed_each_hook_in_place_of_the_drivers_function(driver, runtime, mode):
    # With no card, the runtime would unload the old driver before its table could be read.
    holding = "import ctypes, runpy, sys; ctypes.CDLL('libcuda.so.1')"
    holding += f"; ctypes.CDLL(sys.argv[1], {mode}); runpy.run_path(sys.argv[2])"
    bare, tenant = driver.run("-c", holding, runtime, PROGRAMS.parent / "outside/programs/with_runtime.py")

    looked_up = set(bare["libcuda.so.1"])
    assert looked_up >= {"cuMemAlloc_v2", "cuLaunchKernel", "cuLaunchKernel_ptsz"}
    assert set(tenant["libfairslice.so"]) - {"dlsym", "dlopen", "dlmopen"} == looked_up & HOOKS
    assert set(tenant["libcuda.so.1"]) == looked_up - HOOKS
