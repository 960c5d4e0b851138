"""The interposer is loaded into every process of any image, so what it needs and shows must stay small."""

import re

import pytest

import hatch_build
from tests.native import elf
from tests.native.tools import hook_table


@pytest.fixture(params=["installed", "elastic", pytest.param("arm64", marks=pytest.mark.slow)])
def library(request):
    if request.param == "elastic":
        return elf.INTERPOSER.with_name("libfairslice-elastic.so")
    return elf.INTERPOSER if request.param == "installed" else request.getfixturevalue("arm64_interposer")


def test_it_exports_its_hooks_and_nothing_else(library):
    hooks = {symbol for kind, symbol, _ in hook_table() if kind != "USES"}
    hooks |= hatch_build.driver_symbols() if "elastic" in library.name else set()
    nvml_hooks = {"nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2"}
    assert (
        elf.exports(library) == {"dlsym", "dlopen", "dlmopen", "__asan_default_options"} | hooks | nvml_hooks
    )


def test_it_needs_only_a_glibc_as_old_as_2_17(library):
    assert all(
        re.match(r"(libc|libdl|libpthread)\.so|ld-linux", name) for name in elf.needed_libraries(library)
    )
    versions = elf.needed_versions(library)
    assert "GLIBC_PRIVATE" not in versions
    assert max(tuple(map(int, name.removeprefix("GLIBC_").split("."))) for name in versions) <= (2, 17)
    assert not [name for name in elf.imports(library) if re.match(r"cu[A-Z]|nvml", name)]


def test_it_has_no_means_to_exit_print_take_a_signal_or_read_the_environment(library):
    exits = {"exit", "_exit", "abort", "raise", "kill", "__assert_fail"}
    prints = {"printf", "fprintf", "puts", "fputs", "fwrite", "perror", "syslog", "stdout", "stderr"}
    meddles = {"signal", "sigaction", "umask", "getenv", "secure_getenv"}
    assert "dlvsym" in elf.imports(library)
    assert not elf.imports(library) & (exits | prints | meddles)


def test_loading_it_runs_no_code_and_leaves_the_stack_unexecutable(library):
    assert not re.search(r"\((INIT|INIT_ARRAY|TEXTREL)\)", elf.readelf(library, "--dynamic"))
    assert re.search(r"GNU_STACK .* RW ", elf.readelf(library, "--program-headers"))
