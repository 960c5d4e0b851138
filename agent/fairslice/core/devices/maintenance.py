"""What an administrator asks of a node's agent, by annotations on the Node."""

from collections.abc import Mapping
from dataclasses import dataclass

from fairslice.core.devices.gpus import parse_name
from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.request import PREFIX

CORDON, RELEASE_DRIVER = PREFIX + "cordon", PREFIX + "release-driver"


@dataclass(frozen=True)
class Maintenance:
    """This is stored on disk, so that it holds from the agent's start and without the API server."""

    cordoned: tuple[int | str, ...] = ()  # indexes and UUIDs
    release_driver: bool = False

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
