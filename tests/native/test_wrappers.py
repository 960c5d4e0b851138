"""The build of the interposer that wraps every call, without knowing any signature."""

import re
import subprocess
from pathlib import Path

import pytest

import hatch_build
from tests.native import elf

ELASTIC = hatch_build.NATIVE / "libfairslice-elastic.so"
HEADERS = "".join(path.read_text() for path in Path(hatch_build.nvidia_includes()[1]).glob("cuda*Typedefs.h"))
SIGNATURES = re.findall(r"\*\s*PFN_(cu\w+?)_v\d+(?:_pt..)?\)\s*\(([^;]*)\);", HEADERS)


def test_every_call_that_the_headers_or_the_simulated_driver_name_is_exported():
    exports = elf.exports(ELASTIC)
    simulated = {
        name for name in elf.exports(hatch_build.NATIVE / "simgpu/libcuda.so.1") if name.startswith("cu")
    }
    assert len(SIGNATURES) > 500
    assert ({name for name, _ in SIGNATURES} | simulated) - exports == {"cuProfilerInitialize"}


def test_no_call_takes_more_than_a_wrapper_passes_on():
    """Sixteen words and two floats. Of the structs that are passed by value, the largest has eight words."""
    for name, parameters in SIGNATURES:
        by_value = len(re.findall(r"CUipc\w+Handle\w* \w+", parameters))
        assert parameters.count(",") + 1 + 7 * by_value <= 16, name
        assert len(re.findall(r"\b(?:float|double) \w", parameters)) <= 2, name


def test_arguments_pass_whole_however_the_function_was_found(tmp_path):
    source, driver = Path(__file__).with_name("programs") / "every_argument.c", tmp_path / "libcuda.so.1"
    cc = [*hatch_build.compiler(), "-fvisibility=default", source]
    subprocess.run(
        [*cc, "-DDRIVER", "-shared", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-o", driver], check=True
    )
    subprocess.run([*cc, driver, "-pie", "-ldl", "-o", tmp_path / "program"], check=True)
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "LD_PRELOAD": str(ELASTIC)}
    lines = subprocess.check_output([tmp_path / "program"], env=environment, text=True).splitlines()
    assert lines == [f"{ELASTIC.name} {result}" for result in (1015, 331, 21, 42, 7)]


@pytest.mark.slow
@pytest.mark.in_full
def test_it_builds_for_arm64(tmp_path):
    hatch_build.build_elastic_interposer(hatch_build.zig("aarch64") + hatch_build.FLAGS, tmp_path)
    assert elf.exports(tmp_path / ELASTIC.name) == elf.exports(ELASTIC)
