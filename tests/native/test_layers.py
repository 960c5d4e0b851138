"""The interposer's layers. A module, which is a .c file with its .h, may use its own layer or a lower one.

Uses are read from the objects' undefined symbols, which show calls that no header declares, and from the
includes, which show macros and inline functions.
"""

import re
import shutil
import subprocess
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import pytest

import hatch_build
from tests.native.tools import INTERPOSER_SOURCES, gcc, program

pytestmark = pytest.mark.slow

# time/ and memory/ have the same height, so neither may use the other.
HEIGHTS = {"exports": 4, "hooks": 3, "time": 2, "memory": 2, "process": 1, "base": 0}
UPWARD_TABLE = "subsystems"


class Symbol(NamedTuple):
    module: str
    name: str
    section: str


def module_of(path: Path) -> str:
    return f"{path.parent.name}/{path.stem}"


def layer_of(module: str) -> str:
    return module.split("/")[0]


def symbols_of(source: Path, folder: Path) -> list[Symbol]:
    """The global symbols that a file defines or needs. It is not optimised, so that no call is dropped."""
    output = folder / "module.o"
    cc = gcc("-O0", f"-I{source.parents[1]}", *hatch_build.nvidia_includes())
    subprocess.run([*cc, "-c", source, "-o", output], check=True)
    listing = subprocess.check_output([program("nm"), "--extern-only", "--format=sysv", output], text=True)
    rows = [line.split("|") for line in listing.splitlines() if "|" in line]
    return [Symbol(module_of(source), row[0].strip(), row[-1].strip()) for row in rows]


def definitions(symbols: list[Symbol]) -> dict[str, Symbol]:
    return {symbol.name: symbol for symbol in symbols if symbol.section != "*UND*"}


def faults(sources: Path, symbols: list[Symbol]) -> list[str]:
    defined = definitions(symbols)
    uses = {
        (user, defined[name].module, name)
        for user, name, _ in symbols
        if name in defined and name != UPWARD_TABLE
    }
    for path in sources.glob("*/*.[ch]"):
        for header in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE):
            uses.add((module_of(path), module_of(Path(header)), header))

    found = []
    order = TopologicalSorter()
    for user, used, what in sorted(uses):
        if layer_of(user) != layer_of(used):
            if HEIGHTS[layer_of(user)] <= HEIGHTS[layer_of(used)]:
                found.append(f"{user} uses {what}, of {used}")
        elif user != used:
            order.add(user, used)
    try:
        order.prepare()
    except CycleError as error:
        found.append(f"a circle: {', '.join(sorted(set(error.args[1])))}")
    return found


@pytest.fixture(scope="module")
def symbols(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    return [symbol for source in INTERPOSER_SOURCES.glob("*/*.c") for symbol in symbols_of(source, folder)]


def test_every_file_is_in_a_layer_of_at_most_twenty_modules():
    files = [path for path in INTERPOSER_SOURCES.rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {INTERPOSER_SOURCES / layer for layer in HEIGHTS}
    for layer in HEIGHTS:
        assert len({path.stem for path in files if path.parent.name == layer}) <= 20


def test_no_module_uses_a_higher_layer_or_is_in_a_circle(symbols):
    assert faults(INTERPOSER_SOURCES, symbols) == []


def test_the_one_table_that_leads_upward_is_constant(symbols):
    assert definitions(symbols)[UPWARD_TABLE].section.startswith(".data.rel.ro")


def test_hooks_are_written_only_in_their_own_layer(symbols):
    hooks = [symbol for name, symbol in definitions(symbols).items() if name.startswith("hook_cu")]
    elsewhere = {hook.name for hook in hooks if layer_of(hook.module) != "hooks"}
    assert elsewhere == {"hook_cuGetProcAddress", "hook_cuGetProcAddress_v2"}


def test_the_quota_is_read_through_one_function():
    users = {
        path.name
        for path in INTERPOSER_SOURCES.glob("*/*.[ch]")
        if re.search(r"(\.|->)quota_bytes\b", path.read_text())
    }
    assert users == {
        "limits.c",
        "allowance.c",
        "suspension.c",
        "mps.c",
    }  # the parser, that function's source, the room for a wake, and the driver's own limit


@pytest.mark.parametrize(
    ("file", "planted", "fault"),
    [
        (
            "process/ledger.c",
            "void gate_stop(void); void planted(void) { gate_stop(); }",
            "process/ledger uses gate_stop, of time/gate",
        ),
        ("time/grid.c", '#include "memory/quota.h"', "time/grid uses memory/quota.h, of memory/quota"),
        (
            "process/ledger.c",
            "bool process_join(void); void planted(void) { process_join(); }",
            "a circle: process/ledger, process/process",
        ),
    ],
    ids=["upward", "sideways", "circle"],
)
def test_a_planted_fault_is_found(symbols, tmp_path, file, planted, fault):
    sources = shutil.copytree(INTERPOSER_SOURCES, tmp_path / "interposer")
    (sources / file).write_text(f"{(sources / file).read_text()}{planted}\n")
    assert fault in faults(sources, symbols + symbols_of(sources / file, tmp_path))
