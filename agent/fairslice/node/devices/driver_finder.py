"""Where the agent gets NVML: from `driverRoot`, from the node's own files, or else from its container."""

from pathlib import Path

from fairslice.files.host_files import HostFiles
from fairslice.gpu.driver_files import DriverError, DriverFiles
from fairslice.gpu.host_driver import ROOTS, HostDriver
from fairslice.node.config import AgentConfig


class DriverFinder:
    def __init__(self, config: AgentConfig, state_dir: Path) -> None:
        self.on_host: HostDriver | None = None
        self._host = HostFiles(config.host_root) if config.host_root and config.injection == "auto" else None
        self.root, self._links = config.driver_root, state_dir / "driver"
        self._linked: DriverFiles | None = None

    @property
    def links(self) -> Path | None:
        """A folder of links to the node's driver, if that was found."""
        return self._links if self.on_host else None

    def find(self) -> DriverFiles | None:
        """None leaves the search to the loader."""
        if not self._host:
            return DriverFiles.find(self.root) if self.root else None
        try:
            found = HostDriver.find(self._host, (self.root,) if self.root else ROOTS)
            if found != self.on_host or (found and not self._links.is_dir()):
                self._linked = found.link(self._host, self._links) if found else None
                self.on_host = found
        except OSError as error:
            raise DriverError(f"cannot use the node's driver: {error}") from None
        if self.root and not found:
            raise DriverError(f"no NVIDIA driver in the node's {self.root}: correct driverRoot")
        return self._linked
