"""How the interposer and the GPU get into a container."""

from collections.abc import Sequence
from pathlib import Path

from fairslice.core.devices.gpus import Gpu
from fairslice.core.devices.injection import NO_DEVICES, PRELOAD_PATH, VISIBLE_DEVICES, Injection
from fairslice.core.tenants.edits import ContainerEdits, Mount
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.units import MIB
from fairslice.gpu.driver_files import DriverFiles
from fairslice.gpu.host_driver import HostDriver
from fairslice.node.state import store
from fairslice.node.state.mps_paths import SHARED_MEMORY

_DEVICE_LIST = Path("/var/run/nvidia-container-devices")
_DRIVER_FOLDER = Path("/usr/local/nvidia")  # CUDA's images search here
# The loader searches one of these in every distribution, with no cache and no variable.
_LIBRARY_FOLDERS = ("/usr/lib", "/usr/lib64")
# Triton looks for the driver only in the loader's cache and in LD_LIBRARY_PATH, unless it is told.
_HINTS = {"TRITON_LIBCUDA_PATH": _LIBRARY_FOLDERS[0]}


def interposer_edits(tenant_folder: Path) -> ContainerEdits:
    """Enforcement rests on mounts alone: a pod can override any variable, and ssh drops them."""
    preload, inside = tenant_folder / store.PRELOAD, store.CONTAINER_FOLDER
    return ContainerEdits(
        mounts=[
            Mount(tenant_folder, inside),
            Mount(preload, Path(PRELOAD_PATH)),
            # The same again, through a link. Runtimes mount shorter paths first, so this one lies on top of
            # whatever the pod mounts there.
            Mount(preload, inside / store.ETC_LINK / store.PRELOAD),
            # If the file has gone, the runtime makes a folder in its place, and the container would start
            # unlimited. But no folder can be mounted on a file, so it waits for the agent to mend that.
            Mount(preload, inside / store.GUARD),
        ]
    )


def by_name(way: Injection, cards: Sequence[Gpu], cdi_kind: str) -> ContainerEdits:
    """Asks the runtime for the GPUs."""
    if way == "envvar":
        return ContainerEdits({VISIBLE_DEVICES: ",".join(card.uuid for card in cards)})
    if way == "volume-mounts":
        mounts = [Mount(Path("/dev/null"), _DEVICE_LIST / card.uuid) for card in cards]
        return ContainerEdits({VISIBLE_DEVICES: str(_DEVICE_LIST)}, mounts)
    # CUDA's images set the variable to "all", which NVIDIA's runtime would obey.
    names = [f"{cdi_kind}={card.uuid}" for card in cards]
    return ContainerEdits({VISIBLE_DEVICES: NO_DEVICES}, cdi_devices=names)


def driver_edits(files: DriverFiles, on_host: HostDriver | None) -> ContainerEdits:
    """The driver's libraries and programs, by their paths."""
    if on_host:
        libraries = dict(on_host.libraries)
        mounts = [Mount(path, Path("/usr/bin", name)) for name, path in on_host.programs.items()]
        mounts += [Mount(path, target) for target, path in on_host.registrations.items()]
        mounts += [Mount(on_host.own_folder, _DRIVER_FOLDER)] if on_host.own_folder else []
    else:
        libraries = {path.name: path for path in files.loaded_by_name()}
        mounts = [Mount(files.libraries, _DRIVER_FOLDER / "lib64")]
        mounts += [Mount(files.programs, _DRIVER_FOLDER / "bin")] if files.programs else []
    for folder in _LIBRARY_FOLDERS:
        mounts += [Mount(path, Path(folder, name)) for name, path in libraries.items()]
    return ContainerEdits({VISIBLE_DEVICES: NO_DEVICES, **_HINTS}, mounts)


def device_edits(files: DriverFiles, on_host: HostDriver | None, cards: Sequence[Gpu]) -> ContainerEdits:
    edits = ContainerEdits()
    for path in files.device_files(cards):
        name = path.relative_to(files.devices)
        # Runtimes take only device nodes as devices.
        place = edits.mounts if path.is_file() else edits.devices
        place.append(Mount(on_host.devices / name if on_host else path, "/dev" / name, read_only=False))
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
