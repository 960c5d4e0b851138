from pathlib import Path

from fairslice.core.devices.gpus import Gpu, Instance
from fairslice.core.shares import Share
from fairslice.core.tenants.edits import ContainerEdits, Mount
from fairslice.gpu.driver_files import DriverFiles
from fairslice.node.tenants.injection import add_mps, by_name, device_edits, driver_edits, interposer_edits
from fairslice.sim.machine import Machine, parse_cards
from tests.tenants import tenant_of_slices

CARDS = [Gpu("GPU-a", 0, 3, "model", 0), Gpu("GPU-b", 1, 7, "model", 0)]
DRIVER = DriverFiles(Path("/driver/lib64"), Path("/driver/bin"), Path("/dev"))


def edits(way):
    if way == "host-paths":
        return driver_edits(DRIVER, None) + device_edits(DRIVER, None, CARDS)
    return by_name(way, CARDS, "nvidia.com/gpu")


def test_the_interposer_comes_by_mounts_of_ordinary_files_that_a_user_namespace_can_map():
    mounts = interposer_edits(Path("/state/tenants/t")).mounts
    assert Mount(Path("/state/tenants/t/ld.so.preload"), Path("/etc/ld.so.preload")) in mounts
    assert Mount(Path("/state/tenants/t"), Path("/.fairslice")) in mounts
    assert all(mount.read_only and mount.host_path.is_relative_to("/state") for mount in mounts)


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


def test_host_paths_give_a_mig_instance_its_cards_file_and_only_its_own_access_files(tmp_path):
    machine = Machine.create(tmp_path, parse_cards("40Gi:1g.5Gi+3g.20Gi"))
    card = Gpu(machine.uuids[2], 0, 0, "", 0, instance=Instance(machine.uuids[0], 2, 0, 3 / 7))
    given = device_edits(DriverFiles.find(tmp_path), None, [card])
    devices = {str(mount.container_path) for mount in given.mounts if mount.container_path.parts[1] == "dev"}
    caps = {f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in (21, 22)}
    assert devices == {"/dev/nvidiactl", "/dev/nvidia0"} | caps


def test_an_mps_client_gets_its_daemons_folder_and_shared_memory(tmp_path):
    tenant = tenant_of_slices("t", 1, 0, ("GPU-a::0", "GPU-a::1"), 0.25, Share.of_time(0.25), sharing="mps")
    add_mps(given := ContainerEdits(), tenant, tmp_path)
    assert [mount.container_path for mount in given.mounts] == [tmp_path, Path("/dev/shm")]
    assert given.environment == {
        "CUDA_MPS_PIPE_DIRECTORY": str(tmp_path),
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "25",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=512M",
    }
