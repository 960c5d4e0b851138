"""The sockets on which the agent serves the kubelet."""

import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import grpc

from fairslice.core.errors import InputError

CHECK_INTERVAL_S = 0.25

Context = grpc.aio.ServicerContext[Any, Any]


@contextlib.asynccontextmanager
async def listening(path: Path, add_services: Callable[[grpc.aio.Server], None]) -> AsyncIterator[None]:
    server = grpc.aio.server()
    add_services(server)
    try:
        server.add_insecure_port(f"unix:{path}")
    except RuntimeError:
        raise InputError(f"cannot listen on {path}: the agent must have that folder, and own it") from None
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=0.2)


def identity(path: Path) -> tuple[int, int] | None:
    """It changes when the socket is deleted or replaced."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
