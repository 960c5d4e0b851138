"""What must be added to a container, in terms that fit the device-plugin API and CDI alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath


@dataclass(frozen=True)
class Mount:
    host_path: PurePath
    container_path: PurePath
    read_only: bool = True


@dataclass
class ContainerEdits:
    environment: dict[str, str] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    devices: list[Mount] = field(default_factory=list)
    cdi_devices: list[str] = field(default_factory=list)

    def __add__(self, other: "ContainerEdits") -> "ContainerEdits":
        return ContainerEdits(
            self.environment | other.environment,
            self.mounts + other.mounts,
            self.devices + other.devices,
            self.cdi_devices + other.cdi_devices,
        )


def prepend_paths(environment: Mapping[str, str], firsts: Mapping[str, str]) -> dict[str, str]:
    """The environment with one entry put at the head of each of these search paths."""
    paths = {name: ":".join(filter(None, [first, environment.get(name)])) for name, first in firsts.items()}
    return {**environment, **paths}


def can_be_preloaded(folder: PurePath) -> bool:
    """The loader splits LD_PRELOAD at spaces and colons, and expands what follows a dollar sign."""
    return not set(str(folder)) & set(" :$")
