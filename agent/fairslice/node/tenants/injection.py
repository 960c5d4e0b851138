"""How the interposer and the GPU get into a container."""

from collections.abc import Sequence
from pathlib import Path

from fairslice.core.devices.gpus import Gpu
from fairslice.core.tenants.edits import ContainerEdits, Mount
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.units import MIB
from fairslice.gpu.driver_files import ENTRY_LIBRARIES, DriverFiles
from fairslice.node.config import AgentConfig
from fairslice.node.state import store
from fairslice.node.state.mps_paths import SHARED_MEMORY

_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_DEVICE_LIST = Path("/var/run/nvidia-container-devices")
_DRIVER_FOLDER = Path("/usr/local/nvidia")  # CUDA's images search here


def container_edits(
    tenant_folder: Path, cards: Sequence[Gpu], config: AgentConfig, driver: DriverFiles | None
) -> ContainerEdits:
    edits = _interposer_edits(tenant_folder)
    # CUDA's images set this to "all", which NVIDIA's runtime would obey.
    edits.environment[_VISIBLE_DEVICES] = "void"
    match config.injection:
        case "envvar":
            edits.environment[_VISIBLE_DEVICES] = ",".join(card.uuid for card in cards)
        case "volume-mounts":
            edits.environment[_VISIBLE_DEVICES] = str(_DEVICE_LIST)
            edits.mounts += [Mount(Path("/dev/null"), _DEVICE_LIST / card.uuid) for card in cards]
        case "cdi":
            edits.cdi_devices = [f"{config.cdi_kind}={card.uuid}" for card in cards]
        case "host-paths":
            assert driver, "the configuration requires driverRoot"
            _add_host_paths(edits, driver, cards)
    return edits


def ticket_edits(
    tenant_folder: Path, cards: Sequence[Gpu], config: AgentConfig, driver: DriverFiles | None
) -> ContainerEdits:
    """KAI gives the GPU, through NVIDIA's runtime. Without one, the container sees all `cards`."""
    edits = _interposer_edits(tenant_folder)
    if driver and config.injection == "host-paths":
        _add_host_paths(edits, driver, cards)
    return edits


def add_mps(edits: ContainerEdits, tenant: Tenant, pipes: Path) -> None:
    """The interposer sets these variables again. They are here so that it need only replace their values."""
    (quota_bytes,) = tenant.quota_bytes.values()
    edits.mounts.append(Mount(pipes, pipes, read_only=False))
    edits.mounts.append(Mount(SHARED_MEMORY, Path("/dev/shm"), read_only=False))
    edits.environment |= {
        "CUDA_MPS_PIPE_DIRECTORY": str(pipes),
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(tenant.ceiling_percent),
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={quota_bytes // MIB}M",
    }


def _interposer_edits(tenant_folder: Path) -> ContainerEdits:
    # Enforcement rests on mounts alone: a pod can override any variable, and ssh drops them.
    preload = Mount(tenant_folder / store.PRELOAD, Path("/etc/ld.so.preload"))
    # If that file has gone, the runtime makes a folder in its place and the container would start unlimited.
    # But no file can be mounted on a folder, so with this it does not start until the agent has mended it.
    guard = Mount(Path("/dev/null"), store.CONTAINER_FOLDER / store.PRELOAD)
    return ContainerEdits(mounts=[Mount(tenant_folder, store.CONTAINER_FOLDER), preload, guard])


def _add_host_paths(edits: ContainerEdits, driver: DriverFiles, cards: Sequence[Gpu]) -> None:
    edits.mounts.append(Mount(driver.libraries, _DRIVER_FOLDER / "lib64"))
    if driver.programs:
        edits.mounts.append(Mount(driver.programs, _DRIVER_FOLDER / "bin"))
    # The loader searches one of these in every distribution, with no cache and no variable.
    for folder in ("/usr/lib", "/usr/lib64"):
        edits.mounts += [Mount(driver.libraries / name, Path(folder, name)) for name in ENTRY_LIBRARIES]
    for path in driver.device_files(cards):
        # Runtimes take only device nodes as devices.
        place = edits.mounts if path.is_file() else edits.devices
        place.append(Mount(path, "/dev" / path.relative_to(driver.devices), read_only=False))
