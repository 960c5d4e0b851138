"""Unix sockets in folders of any depth."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# In the state folder of a standalone agent.
AGENT_SOCKET = "agent.sock"


@contextmanager
def short_path(path: Path) -> Iterator[Path]:
    """Another name for the path, good within the block, that fits a socket address's 107 characters."""
    folder_fd = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{folder_fd}/{path.name}")
    finally:
        os.close(folder_fd)
