"""The files through which the agent, the MPS daemons and their clients find each other."""

from pathlib import Path

# The /dev/shm of the daemons' pod, on the node. A server and its clients must have the same.
SHARED_MEMORY = Path("/dev/shm/fairslice-mps")


def pipes_of(state_dir: Path, gpu: str) -> Path:
    """Short, since sockets are in it. It is never removed, since containers mount it."""
    return state_dir / "mps" / gpu[4:12]


def problem_file(state_dir: Path, gpu: str) -> Path:
    return pipes_of(state_dir, gpu).with_suffix(".problem")
