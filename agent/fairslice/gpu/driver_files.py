"""Where a driver's libraries and device files lie on the host."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fairslice.core.devices.gpus import Gpu
from fairslice.core.errors import InputError

NVML_LIBRARY = "libnvidia-ml.so.1"
ENTRY_LIBRARIES = ("libcuda.so.1", NVML_LIBRARY)
MIG_MINORS = "proc/driver/nvidia-caps/mig-minors"
_COMPILERS = ("libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm*.so.4", "libnvidia-gpucomp.so.*")
_SHARED_DEVICES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")


class DriverError(InputError):
    """The driver is not there, or NVML does not start."""


class DriverMismatchError(DriverError):
    """NVML's library and the kernel's module are of different versions."""


@dataclass(frozen=True)
class DriverFiles:
    libraries: Path
    programs: Path | None
    devices: Path

    @classmethod
    def find(cls, root: Path) -> "DriverFiles":
        """`root` is a folder that holds only the driver, as GKE's installer makes one."""
        for libraries in (root / "lib64", root / "lib"):
            if all((libraries / name).exists() for name in ENTRY_LIBRARIES):
                programs = root / "bin" if (root / "bin").is_dir() else None
                devices = root / "dev" if (root / "dev/nvidiactl").exists() else Path("/dev")
                return cls(libraries, programs, devices)
        raise DriverError(
            f"no NVIDIA driver in {root}: its lib64 or lib folder must hold {' and '.join(ENTRY_LIBRARIES)}. "
            "Correct driverRoot, and mount it in the agent's container at the same path"
        )

    def loaded_by_name(self) -> list[Path]:
        """The entry libraries, and the compilers that libcuda loads when a program brings PTX."""
        compilers = [path for pattern in _COMPILERS for path in sorted(self.libraries.glob(pattern))]
        return [self.libraries / name for name in ENTRY_LIBRARIES] + compilers

    def device_files(self, cards: Collection[Gpu]) -> list[Path]:
        shared = [self.devices / name for name in _SHARED_DEVICES]
        own = [name for card in cards for name in (f"nvidia{card.minor}", *self._access_files(card))]
        return [path for path in shared if path.exists()] + [self.devices / name for name in own]

    def _access_files(self, card: Gpu) -> list[str]:
        """A MIG instance opens only to those who can read two more, which the driver numbers in a table."""
        if not card.instance:
            return []
        table = self.devices.parent / MIG_MINORS
        stem = f"gpu{card.minor}/gi{card.instance.gpu_instance}"
        try:
            minors = dict(line.split() for line in table.read_text().splitlines())
            names = f"{stem}/access", f"{stem}/ci{card.instance.compute_instance}/access"
            return [f"nvidia-caps/nvidia-cap{minors[name]}" for name in names]
        except (OSError, KeyError, ValueError):
            raise DriverError(
                f"{table} does not list {card}: use another injection than host-paths"
            ) from None
