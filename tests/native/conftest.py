import functools
import platform

import pytest

import hatch_build
from tests.native.tools import compile_program, gcc, zig


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """`programs/client.c`, built for the oldest glibc that the interposer supports."""
    return compile_program(zig(platform.machine()), "client", tmp_path_factory.mktemp("client"), "-ldl")


@pytest.fixture(scope="session")
def arm64_interposer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm64")
    hatch_build.build_interposer(zig("aarch64"), folder)
    return folder / "libfairslice.so"


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """Given gcc's names for sanitizers, returns the interposer built with them and the compiler's command."""

    @functools.cache
    def build(sanitizers):
        folder = tmp_path_factory.mktemp("sanitized")
        cc = gcc("-O1", "-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
        # A sanitizer calls dlsym before it can run sanitized code, so ours is exported under another name.
        # It has a dlopen of its own too, so ours is hidden.
        (folder / "exports").write_text("SANITIZED { local: dlsym; dlopen; dlmopen; };")
        renaming = (f"-Wl,--version-script={folder / 'exports'}", "-Wl,--defsym=sanitized_dlsym=dlsym")
        hatch_build.build_interposer([*cc, *renaming], folder)
        return folder / "libfairslice.so", cc

    return build
