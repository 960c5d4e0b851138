"""Finds the driver among a node's own files, wherever its installer has put it."""

import platform
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fairslice.files.host_files import HostFiles
from fairslice.gpu.driver_files import ENTRY_LIBRARIES, MIG_MINORS, DriverFiles

# Those of the GPU Operator's driver container, of GKE's installer, of Talos, and of packages.
ROOTS = tuple(map(Path, ("/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "/usr/local/glibc", "/")))

_LIBRARY_FOLDERS = (f"usr/lib/{platform.machine()}-linux-gnu", "usr/lib64", "usr/lib", "lib64", "lib")
_PROGRAM_FOLDERS = ("usr/bin", "bin", "usr/local/bin")
_PROGRAMS = ("nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server")
# The driver's libraries whose names do not end in its version.
_UNVERSIONED = ("libnvidia-nvvm70.so.*", "libnvidia-api.so.*", "libnvidia-egl-*.so.*")
# By these, the loaders of Vulkan, EGL, OpenCL and OptiX find the driver. Each has its folder in a container.
_REGISTRATIONS = {
    "vulkan/icd.d/nvidia_icd.json": "/etc",
    f"vulkan/icd.d/nvidia_icd.{platform.machine()}.json": "/etc",
    "OpenCL/vendors/nvidia.icd": "/etc",
    "glvnd/egl_vendor.d/10_nvidia.json": "/usr/share",
    "nvidia/nvoptix.bin": "/usr/share",
}
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"


@dataclass(frozen=True)
class HostDriver:
    """Paths are as the node names them."""

    build: Path  # of libcuda, which has the version in its name
    libraries: Mapping[str, Path]  # by the name that programs ask for
    programs: Mapping[str, Path]
    registrations: Mapping[Path, Path]  # by their path in a container
    devices: Path
    own_folder: Path | None  # its root, if that holds nothing else, as on GKE

    @classmethod
    def find(cls, host: HostFiles, roots: tuple[Path, ...] = ROOTS) -> "HostDriver | None":
        for root in roots:
            installed = HostFiles(host.path(root))  # a driver container's links lead into its own root
            for folder in _LIBRARY_FOLDERS:
                if all(installed.has(f"{folder}/{name}") for name in ENTRY_LIBRARIES):
                    programs = {name: _first(installed, _PROGRAM_FOLDERS, name) for name in _PROGRAMS}
                    registrations = {
                        Path(target, name): _first(installed, ("etc", "usr/share", "share", ""), name)
                        for name, target in _REGISTRATIONS.items()
                    }
                    return cls(
                        host.name_of(installed.path(f"{folder}/{ENTRY_LIBRARIES[0]}")),
                        {name: host.name_of(path) for name, path in _libraries(installed, folder)},
                        {name: host.name_of(path) for name, path in programs.items() if path},
                        {name: host.name_of(path) for name, path in registrations.items() if path},
                        root / "dev" if installed.has("dev/nvidiactl") else Path("/dev"),
                        None if installed.has("usr") or installed.has(f"{folder}/libc.so.6") else root,
                    )
        return None

    def link(self, host: HostFiles, folder: Path) -> DriverFiles:
        """Makes a folder of links that holds only the driver, for the agent and the MPS daemons. With the
        node's whole folder of libraries on their path, they would load its C library too."""
        shutil.rmtree(folder, ignore_errors=True)
        links = {f"lib64/{name}": path for name, path in self.libraries.items()}
        links |= {f"bin/{name}": path for name, path in self.programs.items()}
        root = self.devices.parent if host.has(self.devices.parent / MIG_MINORS) else Path("/")
        for name, path in (links | {"dev": self.devices, "proc": root / "proc"}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(host.path(path))
        return DriverFiles(folder / "lib64", folder / "bin" if self.programs else None, folder / "dev")


def _first(installed: HostFiles, folders: tuple[str, ...], name: str) -> Path | None:
    return next(filter(Path.is_file, (installed.path(f"{folder}/{name}") for folder in folders)), None)


def _libraries(installed: HostFiles, folder: str) -> Iterator[tuple[str, Path]]:
    """A library that has links goes by their names, which outlast an upgrade of the driver."""
    cuda = installed.path(f"{folder}/{ENTRY_LIBRARIES[0]}")
    version = cuda.name.partition(".so.")[2]
    patterns = [*_UNVERSIONED, *[f"lib*.so.{version}"] * ("." in version)]
    files = {path for pattern in patterns for path in cuda.parent.glob(pattern) if not path.is_symlink()}
    links = {name: installed.path(f"{folder}/{name}") for name in ENTRY_LIBRARIES}
    for link in filter(Path.is_symlink, sorted(cuda.parent.glob("lib*.so*"))):
        if (target := installed.path(installed.name_of(link))) in files:
            links[link.name] = target
    for name, target in links.items():
        link = cuda.parent / name
        yield name, link if link.resolve() == target else target  # an absolute one may lead elsewhere
    yield from ((path.name, path) for path in sorted(files - set(links.values())))


def has_gpu(pci_devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Whether the machine has an NVIDIA GPU that is not set aside for virtual machines."""
    return any(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CONTROLLER)
        and (device / "driver").resolve().name != "vfio-pci"
        for device in pci_devices.glob("*")
    )
