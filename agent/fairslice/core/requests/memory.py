"""What a container asks of elastic memory: a new guarantee, and a limit up to which it may borrow."""

from collections.abc import Mapping
from dataclasses import dataclass

from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import PREFIX, container_values
from fairslice.core.units import GIB, format_bytes, parse_bytes, whole_slices

RESIZE, LIMIT, SHOWN = "gpu-memory-resize", "gpu-memory-limit", "gpu-memory-shown"
# Well above the largest GPU. More than this is a mistake of units.
LARGEST_BYTES = 512 * GIB


@dataclass(frozen=True)
class MemoryRequest:
    """Sizes are for each GPU, in whole slices, and 0 if they are not stated."""

    size_bytes: int = 0
    limit_bytes: int = 0
    shows_limit: bool = False


NO_MEMORY_REQUEST = MemoryRequest()


def parse_size(name: str, text: str) -> int:
    """`name` is what the user wrote it under."""
    try:
        size_bytes = parse_bytes(text)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if size_bytes > LARGEST_BYTES:
        raise InputError(f"{name} is {quoted(text)}, more than {format_bytes(LARGEST_BYTES)}: check the unit")
    return whole_slices(size_bytes)


def parse_memory(values: Mapping[str, str], prefix: str = PREFIX) -> MemoryRequest:
    size_bytes, limit_bytes = (
        parse_size(prefix + key, values[key]) if key in values else 0 for key in (RESIZE, LIMIT)
    )
    if (shown := values.get(SHOWN, "guarantee").strip().lower()) not in ("guarantee", "limit"):
        raise InputError(f"{prefix}{SHOWN} is {quoted(values[SHOWN])}: write guarantee or limit")
    if shown == "limit" and not limit_bytes:
        raise InputError(f"{prefix}{SHOWN} is limit, but there is none: set {prefix}{LIMIT}")
    return MemoryRequest(size_bytes, limit_bytes, shown == "limit")


def memory_request_of(pod: Pod, container: str) -> MemoryRequest:
    """An init container hands its slices on to later ones, so it keeps to them."""
    request = parse_memory(container_values(pod.annotations, container, pod.containers))
    return NO_MEMORY_REQUEST if pod.containers[container].kind == "init" else request
