"""What an administrator asks of a node's agent, by annotations on the Node, and what NVIDIA's GPU Operator
asks by its labels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fairslice.core.devices.gpus import parse_name
from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.request import PREFIX

CORDON, RELEASE_DRIVER = PREFIX + "cordon", PREFIX + "release-driver"

UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
# From the state in which the Operator evicts its own GPU pods, until the new driver runs.
_UPGRADING = ("pod-deletion-required", "drain-required", "pod-restart-required")
_PAUSED = "paused-for-driver-upgrade"


def is_upgrading_driver(labels: Mapping[str, str], unschedulable: bool) -> bool:
    """The Operator also pauses its parts when the driver's pod only restarts, and then spares GPU pods. It
    cordons the node only if it is going to unload the driver."""
    paused = any(_PAUSED in text for key, text in labels.items() if key.startswith("nvidia.com/gpu.deploy."))
    state = labels.get(UPGRADE_STATE)
    return state in _UPGRADING or (unschedulable and (paused or state == "upgrade-failed"))


@dataclass(frozen=True)
class Maintenance:
    """This is stored on disk, so that it holds from the agent's start and without the API server."""

    cordoned: tuple[int | str, ...] = ()  # indexes and UUIDs
    release_driver: bool = False
    upgrading: bool = False  # the GPU Operator is about to unload the driver, so tenants must leave

    @property
    def asker(self) -> str:
        return "the GPU Operator's upgrade" if self.upgrading else RELEASE_DRIVER

    def with_upgrade(self, upgrading: bool) -> "Maintenance":
        return replace(self, release_driver=self.release_driver or upgrading, upgrading=upgrading)

    @classmethod
    def parse(cls, annotations: Mapping[str, str]) -> "Maintenance":
        names, release = annotations.get(CORDON, ""), annotations.get(RELEASE_DRIVER, "false")
        try:
            cordoned = tuple(map(parse_name, names.replace(",", " ").split()))
        except ValueError as error:
            raise InputError(f"{CORDON} is {quoted(names)}: {error}, with commas between") from None
        if release.strip().lower() not in ("true", "false"):
            raise InputError(f'{RELEASE_DRIVER} is {quoted(release)}: write "true", or remove it')
        return cls(cordoned, release.strip().lower() == "true")
