"""The driver is found as each installer lays it out."""

import platform
from pathlib import Path

import pytest

from fairslice.files.host_files import HostFiles
from fairslice.gpu.driver_files import DriverFiles
from fairslice.gpu.host_driver import HostDriver, has_gpu

VERSION = "580.65.06"
DEBIAN = f"usr/lib/{platform.machine()}-linux-gnu"


def lay_out(root, files=(), links={}):  # noqa: B006
    for name in (*files, *links):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name in files:
        (root / name).write_text(Path(name).name)
    for name, target in links.items():
        (root / name).symlink_to(target)


def install(root, folder):
    named = ("libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler")
    files = [f"{folder}/{name}.so.{VERSION}" for name in (*named, "libnvidia-gpucomp")]
    links = {f"{folder}/{name}.so.1": f"{name}.so.{VERSION}" for name in named}
    lay_out(root, [*files, f"{folder}/libc.so.6"], links | {f"{folder}/libcuda.so": "libcuda.so.1"})


@pytest.mark.parametrize(
    ("root", "folder"),
    [("", DEBIAN), ("", "usr/lib64"), ("run/nvidia/driver", DEBIAN), ("home/kubernetes/bin/nvidia", "lib64")],
)
def test_only_the_drivers_files_are_taken_by_names_that_outlast_an_upgrade(tmp_path, root, folder):
    host = HostFiles(tmp_path / "host")
    install(host.root / root, folder)
    lay_out(host.root / root, ["usr/bin/nvidia-smi", "usr/bin/ls", "usr/share/vulkan/icd.d/nvidia_icd.json"])

    found = HostDriver.find(host)
    names = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1"]
    assert found.libraries == {
        name: Path("/", root, folder, name) for name in [*names, f"libnvidia-gpucomp.so.{VERSION}"]
    }
    assert (list(found.programs), list(map(str, found.registrations))) == (
        ["nvidia-smi"],
        ["/etc/vulkan/icd.d/nvidia_icd.json"],
    )
    files = found.link(host, tmp_path / "links")
    assert DriverFiles.find(tmp_path / "links").libraries == files.libraries
    assert (files.libraries / "libcuda.so.1").read_text() == f"libcuda.so.{VERSION}"


def test_debians_absolute_links_are_followed_on_the_node(tmp_path):
    install(tmp_path, f"{DEBIAN}/nvidia/current")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        alternative = {f"etc/alternatives/{name}": f"/{DEBIAN}/nvidia/current/{name}"}
        lay_out(tmp_path, links={f"{DEBIAN}/{name}": f"/etc/alternatives/{name}"} | alternative)
    assert HostDriver.find(HostFiles(tmp_path)).libraries["libcuda.so.1"] == Path(
        f"/{DEBIAN}/nvidia/current/libcuda.so.1"
    )


def test_a_driver_container_goes_before_the_nodes_own_files_and_brings_its_devices(tmp_path):
    assert HostDriver.find(HostFiles(tmp_path)) is None
    install(tmp_path, DEBIAN)
    assert HostDriver.find(HostFiles(tmp_path)).devices == Path("/dev")
    install(tmp_path / "run/nvidia/driver", DEBIAN)
    lay_out(tmp_path, ["run/nvidia/driver/dev/nvidiactl"])
    assert HostDriver.find(HostFiles(tmp_path)).devices == Path("/run/nvidia/driver/dev")


@pytest.mark.parametrize(
    ("vendor", "kind", "driver", "expected"),
    [
        ("0x10de", "0x030200", None, True),
        ("0x10de", "0x030000", "nvidia", True),
        ("0x10de", "0x030200", "vfio-pci", False),
        ("0x10de", "0x060400", None, False),
        ("0x8086", "0x030000", "i915", False),
    ],
)
def test_a_gpu_is_seen_on_the_bus_before_it_has_a_driver(tmp_path, vendor, kind, driver, expected):
    (device := tmp_path / "0000:00:04.0").mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    if driver:
        (device / "driver").symlink_to(f"../../drivers/{driver}")
    assert has_gpu(tmp_path) is expected
