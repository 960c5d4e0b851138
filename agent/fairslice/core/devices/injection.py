"""The ways in which a GPU can reach a container."""

from typing import Literal, NamedTuple

# With `own-cdi` the agent writes the CDI file, and with `cdi` somebody else does.
Injection = Literal["own-cdi", "cdi", "host-paths", "envvar", "volume-mounts"]

# With these, NVIDIA's runtime gives the GPU.
BY_NVIDIAS_RUNTIME = ("envvar", "volume-mounts")
VISIBLE_DEVICES, NO_DEVICES = "NVIDIA_VISIBLE_DEVICES", "void"
PRELOAD_PATH = "/etc/ld.so.preload"


class InjectionStatus(NamedTuple):
    way: Injection | None = None
    note: str = ""  # why it is not the agent's own CDI file
    problem: str = ""  # why no way works
