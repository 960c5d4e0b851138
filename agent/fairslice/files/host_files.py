"""A node's files, which a pod sees under some folder."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path, PurePath

MAX_FILE_BYTES = 4 << 20
MAX_LINKS = 40


@dataclass(frozen=True)
class HostFiles:
    """Every path but `root` is as the node itself names it."""

    root: Path

    def path(self, name: PurePath | str) -> Path:
        """Follows links as the node would, so that an absolute one stays under `root`."""
        found, parts, links = self.root, list(PurePath(name).parts), 0
        while parts:
            part = parts.pop(0)
            if part in ("/", ".."):
                found = self.root if part == "/" or found == self.root else found.parent
            elif os.path.islink(found / part) and (links := links + 1) <= MAX_LINKS:  # noqa: PTH114
                parts[:0] = (found / part).readlink().parts
            else:
                found /= part
        return found

    def has(self, name: PurePath | str) -> bool:
        """What may not be looked at is taken to be there."""
        try:
            self.path(name).stat()
        except OSError as error:
            return isinstance(error, PermissionError)
        return True

    def text(self, name: PurePath | str) -> str | None:
        with contextlib.suppress(OSError), self.path(name).open("rb") as file:
            return file.read(MAX_FILE_BYTES).decode("utf-8-sig", errors="replace")
        return None

    def names(self, folder: str, pattern: str) -> list[str]:
        with contextlib.suppress(OSError):
            inside = self.path(folder)
            return sorted(f"{folder}/{path.relative_to(inside)}" for path in inside.glob(pattern))
        return []

    def name_of(self, path: Path) -> Path:
        """The node's own name for a path under `root`."""
        return "/" / path.relative_to(self.root)
