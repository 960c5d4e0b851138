"""What a shared library asks of the loader and offers to it."""

import re
import subprocess
from pathlib import Path

import hatch_build
from tests.native.tools import program

INTERPOSER = hatch_build.NATIVE / "libfairslice.so"


def readelf(library: Path, *options: str) -> str:
    return subprocess.check_output([program("readelf"), "--wide", *options, library], text=True)


def _symbols(library: Path) -> list[tuple[str, str]]:
    return re.findall(r"(?:GLOBAL|WEAK) +\w+ +(\w+) (\w+)", readelf(library, "--dyn-syms"))


def exports(library: Path) -> set[str]:
    return {name for section, name in _symbols(library) if section != "UND"}


def imports(library: Path) -> set[str]:
    return {name for section, name in _symbols(library) if section == "UND"}


def needed_libraries(library: Path) -> set[str]:
    return set(re.findall(r"\(NEEDED\).*\[(.*)\]", readelf(library, "--dynamic")))


def needed_versions(library: Path) -> set[str]:
    return set(re.findall(r"Name: (\S+) +Flags", readelf(library, "--version-info")))
