"""The node that the doctor examines."""

from dataclasses import dataclass
from pathlib import Path

from fairslice.files.host_files import HostFiles
from fairslice.node.config import AgentConfig


@dataclass(frozen=True)
class Host(HostFiles):
    config: AgentConfig
    state_dir: Path
    kubelet_root: Path
