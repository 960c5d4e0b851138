"""The builds of the interposer on a node. A mapped library must never change, so each is named by its
content, and lasts while a tenant's folder has a hard link to it."""

import contextlib
import hashlib
import subprocess
import sys
import threading
from importlib import resources
from pathlib import Path

from fairslice.core.errors import InputError
from fairslice.node.state.disk import holds, replace_file

LIBRARY = "libfairslice.so"
ELASTIC_LIBRARY = "libfairslice-elastic.so"  # for tenants that may be suspended


class Libraries:
    _lock = threading.RLock()  # both of the disk's threads come here, and both builds share the folder

    def __init__(self, folder: Path, name: str = LIBRARY) -> None:
        self._folder, self._stem = folder, Path(name).stem
        self._content = (resources.files("fairslice") / "_native" / name).read_bytes()
        self._current = self._path(self._content)
        self._checked = False

    def install(self) -> None:
        """Puts this release's build in place, or mends it."""
        with self._lock:
            if not holds(self._current, self._content):
                self._folder.mkdir(exist_ok=True)
                replace_file(self._current, self._content, 0o755, durable=True)
            if not self._checked:
                self._check()
                self._checked = True

    def link(self, link: Path) -> None:
        """A tenant keeps the build that it began with, unless that is damaged."""
        with self._lock:
            if link.is_file() and (self._is_current(link) or self._path(link.read_bytes()).exists()):
                return
            self.install()
            draft = link.with_name(f".{link.name}")
            draft.unlink(missing_ok=True)
            draft.hardlink_to(self._current)
            draft.replace(link)

    def remove_unused(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # only tidying
            for library in self._folder.iterdir():
                if library != self._current and library.stat().st_nlink == 1:
                    library.unlink()

    def _is_current(self, link: Path) -> bool:
        """Comparing takes far less time than hashing."""
        return holds(link, self._content) and self._current.exists()

    def _path(self, content: bytes) -> Path:
        return self._folder / f"{self._stem}-{hashlib.sha256(content).hexdigest()[:16]}.so"

    def _check(self) -> None:
        """The loader skips a preloaded library that it cannot load, and the program then runs unlimited."""
        code = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).cuMemAlloc_v2"
        trial = subprocess.run([sys.executable, "-I", "-S", "-c", code, self._current], capture_output=True)
        if trial.returncode != 0:
            raise InputError(
                f"the interposer does not load from {self._folder.parent}, so nothing would be enforced: "
                "choose a --state-dir that is not mounted noexec or, if it is not, install fairslice again"
            )
