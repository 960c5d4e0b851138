from pathlib import Path

import pytest

from fairslice.core.cards import Card
from fairslice.core.edits import Mount
from fairslice.gpu.driver_files import DriverFiles
from fairslice.node.config import Config
from fairslice.node.injection import container_edits

CARDS = [Card("GPU-a", 0, 3, "model", 0), Card("GPU-b", 1, 7, "model", 0)]
DRIVER = DriverFiles(Path("/driver/lib64"), Path("/driver/bin"), Path("/dev"))


def edits(injection):
    config = Config.model_validate({"version": 1, "injection": injection, "driverRoot": "/driver"})
    return container_edits(Path("/state/tenants/t"), CARDS, config, DRIVER)


@pytest.mark.parametrize("injection", ["envvar", "cdi", "volume-mounts", "host-paths"])
def test_every_way_brings_the_interposer_by_mounts_and_nothing_writable(injection):
    mounts = edits(injection).mounts
    assert Mount(Path("/state/tenants/t/ld.so.preload"), Path("/etc/ld.so.preload")) in mounts
    assert Mount(Path("/state/tenants/t"), Path("/.fairslice")) in mounts
    assert all(mount.read_only for mount in mounts)
    assert edits(injection).environment.keys() == {"NVIDIA_VISIBLE_DEVICES"}


def test_envvar_names_the_gpus_to_nvidias_runtime():
    assert edits("envvar").environment["NVIDIA_VISIBLE_DEVICES"] == "GPU-a,GPU-b"


def test_cdi_names_devices_and_silences_the_images_own_variable():
    assert edits("cdi").cdi_devices == ["nvidia.com/gpu=GPU-a", "nvidia.com/gpu=GPU-b"]
    assert edits("cdi").environment["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_volume_mounts_name_the_gpus_where_a_pod_cannot():
    assert (
        Mount(Path("/dev/null"), Path("/var/run/nvidia-container-devices/GPU-b"))
        in edits("volume-mounts").mounts
    )


def test_host_paths_bring_the_driver_and_the_device_nodes_by_minor_number():
    assert {"nvidia3", "nvidia7"} <= {device.container_path.name for device in edits("host-paths").devices}
    assert (
        Mount(Path("/driver/lib64/libcuda.so.1"), Path("/usr/lib/libcuda.so.1")) in edits("host-paths").mounts
    )
