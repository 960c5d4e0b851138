"""The agent's child processes. Each has a socket to the agent as its stdin, and ends when that closes."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator

LONGEST_LINE_BYTES = 1 << 26


@contextlib.asynccontextmanager
async def started(
    module: str,
    *arguments: str,
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter, asyncio.subprocess.Process]]:
    """Runs a Python module. After the block, the process has ended."""
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours, limit=LONGEST_LINE_BYTES)
    with contextlib.closing(writer):
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only the agent.
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", module, *arguments, stdin=theirs.fileno(), start_new_session=True
            )
        try:
            yield reader, writer, process
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)  # `process.kill` may reap it, and lose its status
            await process.wait()
