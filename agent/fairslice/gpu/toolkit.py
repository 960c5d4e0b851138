"""The configuration of NVIDIA's container runtime."""

import tomllib
from typing import NamedTuple

from fairslice.core.errors import InputError
from fairslice.files.host_files import HostFiles

BY_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"
BY_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"

_FILES = (
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",  # the GPU Operator's
    "/etc/nvidia-container-runtime/config.toml",
)


class Toolkit(NamedTuple):
    file: str
    obeys_variable: bool
    obeys_mounts: bool
    mode: str


def read_toolkit(host: HostFiles) -> Toolkit | None:
    for file in _FILES:
        if (text := host.text(file)) is not None:
            try:
                values = tomllib.loads(text)
                mode = str(values.get("nvidia-container-runtime", {}).get("mode", "auto"))
            except (tomllib.TOMLDecodeError, AttributeError) as error:
                raise InputError(f"{file} is not valid: {error}.") from None
            return Toolkit(file, values.get(BY_VARIABLE) is not False, values.get(BY_MOUNTS) is True, mode)
    return None
