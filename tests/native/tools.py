"""The programs that these tests need, and how they build and start their own."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NoReturn

import pytest

import hatch_build
from hack.cluster.tools import CACHE

PROGRAMS = Path(__file__).parent / "programs"
INTERPOSER_SOURCES = hatch_build.SOURCES / "interposer"


def unavailable(reason: str) -> NoReturn:
    if os.environ.get("FAIRSLICE_REQUIRE_TOOLS") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name: str) -> str:
    return shutil.which(name) or unavailable(f"{name} is not installed: run hack/install-native-tools")


def unpacked(name: str) -> Path:
    path = CACHE / "native" / name
    return path if path.exists() else unavailable(f"{path} is absent: run hack/install-native-tools")


def zig(processor: str) -> list[str]:
    return [*hatch_build.zig(processor), *hatch_build.FLAGS]


def gcc(*flags: str) -> list[str]:
    return [program("gcc"), *hatch_build.FLAGS, *flags]


def compile_program(cc: list[str], name: str, folder: Path, *link_flags: object) -> str:
    source, output = PROGRAMS / f"{name}.c", folder / name
    command = [*cc, "-Werror", *hatch_build.nvidia_includes(), source, *link_flags, "-o", output]
    subprocess.run(list(map(str, command)), check=True)
    return str(output)


def hook_table() -> list[tuple[str, str, int]]:
    """Each row's kind, symbol and CUDA version."""
    row = r"^([A-Z_]+)\((\w+), (\w*), (\d+)(?:, (_pt\w+))?"
    rows = re.findall(row, (INTERPOSER_SOURCES / "base/hooks.def").read_text(), re.MULTILINE)
    return [(kind, name + suffix + twin, int(version)) for kind, name, suffix, version, twin in rows]


def with_interposer(library: Path, *command: str) -> list[str]:
    """Makes a tenant's command able to load another build of the interposer, and loads none itself.

    The interposer looks for its tenant's files beside itself, so they are linked into the build's folder.
    """
    script = """
        for file in "${LD_PRELOAD%/*}"/*; do
            [ "$file" = "$LD_PRELOAD" ] || ln -sf "$file" "$0"
        done
        unset LD_PRELOAD
        exec "$@"
    """
    return ["sh", "-c", script, str(library.parent), *command]


def sanitized_command(library: Path, *command: str) -> list[str]:
    """Runs a program that is linked to a sanitized interposer, and ends it at the first report."""
    # gcc's sanitizers cannot place their shadow memory under the wider address randomisation of new kernels.
    script = f'LD_LIBRARY_PATH={library.parent}:$LD_LIBRARY_PATH TSAN_OPTIONS=halt_on_error=1 exec "$@"'
    return [program("setarch"), "--addr-no-randomize", "sh", "-c", script, "-", *command]
