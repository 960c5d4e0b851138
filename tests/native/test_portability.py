"""Ordinary programs always start, whatever their C library and driver, and those on glibc are enforced."""

import functools
import itertools
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import hatch_build
from fairslice.core.units import GIB
from tests.native.tools import (
    compile_program,
    gcc,
    hook_table,
    program,
    unavailable,
    unpacked,
    with_interposer,
    zig,
)

pytestmark = pytest.mark.slow

LIMITS = "--memory 2Gi --time-limit 0.25 --gpu 0"
OUT_OF_MEMORY = 2
CUDA_10_2 = 10020
PLUGIN = Path(__file__).parent / "interposer/programs/plugin.c"


def ask(tenant, command):
    tenant.tell(command)
    return tenant.hear()


def assert_enforced(node, tenant):
    loader = ask(tenant, "loader")
    assert loader["interposed"] and loader["next_is_right"] and loader["miss_is_told"]
    assert not ask(tenant, "find cuMemAlloc_v2")  # no driver is loaded yet
    assert ask(tenant, "open")["total_bytes"] == 2 * GIB
    assert ask(tenant, "fill")["result"] == OUT_OF_MEMORY
    assert GIB < node.machine.snapshot().process(tenant.pid).memory_bytes <= 2 * GIB
    ask(tenant, "saturate")
    (busy,) = node.measure(1, [[tenant.pid]])
    assert 0.02 < busy < 0.35


def assert_enforced_in_isolation(node, cc, driver, folder, wrap):
    """Rebinding reads the loader's tables, which differ between processors and versions of glibc."""
    plugin, isolator = folder / "plugin.so", compile_program(cc, "isolator", folder, "-ldl")
    flags = ("-shared", "-fvisibility=default", *hatch_build.nvidia_includes(), "-ldl")
    subprocess.run([*cc, PLUGIN, *flags, driver / "libcuda.so.1", "-o", plugin], check=True)
    for how, route in itertools.product(["RTLD_DEEPBIND", "dlmopen"], ["call", "dlsym"]):
        tenant = node.tenant(LIMITS, *wrap(isolator, str(plugin), how, route))
        assert GIB < tenant.hear() <= 2 * GIB, (how, route)
        assert tenant.wait() == 0


def build_driver(cc, folder, machine):
    """Another build of the simulated driver, on the same machine. Returns its library folder."""
    hatch_build.build_simgpu(cc, folder / "lib")
    (folder / "dev").symlink_to(machine.root / "dev")
    return folder / "lib"


@pytest.fixture
def as_in_a_container():
    """Wraps a tenant's command so that the interposer comes by /etc/ld.so.preload, in an /etc of its own."""
    unshare = [program("unshare"), "--mount", "--propagation=private"]
    unshare += [] if os.geteuid() == 0 else ["--map-root-user"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        unavailable("this user may not make a mount namespace")
    script = (
        'mount -t tmpfs etc /etc && echo "$LD_PRELOAD" >/etc/ld.so.preload && unset LD_PRELOAD && exec "$@"'
    )
    return lambda *command: [*unshare, "sh", "-c", script, "-", *command]


@pytest.fixture(scope="module", params=["musl", "static"])
def foreign_program(request, tmp_path_factory):
    """The command of a client that glibc's loader has no part in."""
    folder = tmp_path_factory.mktemp(request.param)
    root = unpacked("debian/usr/lib/x86_64-linux-musl")
    cc = gcc("-nostdinc", "-nostdlib", f"-isystem{unpacked('debian/usr/include/x86_64-linux-musl')}")
    if request.param == "static":
        return [compile_program(cc, "client", folder, "-static", root / "crt1.o", root / "libc.a", "-lgcc")]
    loader = unpacked("debian/lib/x86_64-linux-musl/libc.so")  # musl is its own loader
    return [str(loader), compile_program(cc, "client", folder, root / "Scrt1.o", loader)]


def test_a_program_on_this_machines_glibc_is_enforced_with_no_variable_set(node, client, as_in_a_container):
    assert_enforced(node, node.tenant(LIMITS, *as_in_a_container(client)))


def test_a_program_on_glibc_2_17_is_enforced(node, client, as_in_a_container, tmp_path):
    glibc = unpacked("old-glibc/x86_64-conda-linux-gnu/sysroot/lib64")
    loader = (str(glibc / "ld-2.17.so"), "--library-path", f"{glibc}:{node.machine.library_dir}")
    tenant = node.tenant(LIMITS, *as_in_a_container(*loader, client))
    assert ask(tenant, "loader")["c_library"] == "2.17"
    assert_enforced(node, tenant)
    node.end_programs()
    wrap = functools.partial(as_in_a_container, *loader)
    assert_enforced_in_isolation(node, zig(platform.machine()), node.machine.library_dir, tmp_path, wrap)


def test_a_program_on_arm64_is_enforced(node, arm64_interposer, tmp_path):
    qemu, glibc = unpacked("debian/usr/bin/qemu-aarch64-static"), unpacked("debian/usr/aarch64-linux-gnu")
    driver = build_driver(zig("aarch64"), tmp_path, node.machine)
    client = compile_program(zig("aarch64"), "client", tmp_path, "-ldl")
    variables = ("-E", f"LD_PRELOAD={arm64_interposer}", "-E", f"LD_LIBRARY_PATH={driver}")
    wrap = functools.partial(with_interposer, arm64_interposer, str(qemu), "-L", str(glibc), *variables)
    assert_enforced(node, node.tenant(LIMITS, *wrap(client)))
    node.end_programs()
    assert_enforced_in_isolation(node, zig("aarch64"), driver, tmp_path, wrap)


def test_a_program_on_an_old_driver_is_enforced_and_is_offered_nothing_newer(node, client, tmp_path):
    newer = sorted({symbol for _, symbol, version in hook_table() if version > CUDA_10_2})
    (tmp_path / "exports").write_text(f"{{ local: {'; '.join(newer)}; }};")
    hiding = (f"-Wl,--version-script={tmp_path / 'exports'}", "-Wl,--undefined-version")
    driver = build_driver([*zig(platform.machine()), *hiding], tmp_path, node.machine)
    command = ("env", f"LD_LIBRARY_PATH={driver}", client)

    curious = node.tenant("--memory 1Gi --gpu 1", *command)
    ask(curious, "open")
    assert "cuGetProcAddress" in newer
    assert not [symbol for symbol in newer if ask(curious, f"find {symbol}")]
    assert_enforced(node, node.tenant(LIMITS, *command))


def test_a_shell_and_a_program_start_where_there_is_no_driver(node, client, as_in_a_container, capfd):
    script = f"LD_LIBRARY_PATH= {client}; echo $?"
    tenant = node.tenant(LIMITS, *as_in_a_container("bash", "-c", script))
    assert ask(tenant, "loader")["interposed"]
    if ask(tenant, "open") is not None:
        pytest.skip("this machine has a driver of its own")
    assert not ask(tenant, "find cuMemAlloc_v2")
    assert tenant.communicate()[0] == "0\n"
    assert capfd.readouterr().err == ""


def test_a_program_built_with_the_address_sanitizer_is_enforced(node, as_in_a_container, tmp_path):
    client = compile_program(gcc("-fsanitize=address"), "client", tmp_path)
    tenant = node.tenant(LIMITS, *as_in_a_container(program("setarch"), "--addr-no-randomize", client))
    assert ask(tenant, "open")["total_bytes"] == 2 * GIB


def test_musl_and_static_programs_run_on_without_it(node, foreign_program, as_in_a_container, capfd):
    tenant = node.tenant(LIMITS, *as_in_a_container(*foreign_program))
    loader = ask(tenant, "loader")
    assert (loader["c_library"], loader["interposed"]) == ("musl", False)
    tenant.communicate()
    assert (tenant.returncode, capfd.readouterr().err) == (0, "")


def test_a_lookup_with_no_driver_loaded_works_under_gvisor(tmp_path):
    """Its vDSO is linked at an address that cannot be read, and the lookup walks every loaded object."""
    if os.geteuid() != 0:
        unavailable("gVisor needs root")
    runsc = [unpacked("debian/usr/bin/runsc"), "--network=none", "--ignore-cgroups", f"--root={tmp_path}"]
    probe = "import ctypes; found = hasattr(ctypes.CDLL(None), 'cuInit')\n"
    probe += "print('libfairslice' in open('/proc/self/maps').read(), found)"
    command = ["env", f"LD_PRELOAD={hatch_build.NATIVE / 'libfairslice.so'}", sys.executable, "-c", probe]
    assert subprocess.run([*runsc, "do", *command], capture_output=True, text=True).stdout == "True False\n"
