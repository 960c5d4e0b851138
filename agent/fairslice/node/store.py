"""The state folder.

    agent.lock                 held by the agent that uses this folder
    lib/libfairslice-HASH.so   each build of the interposer that a tenant still uses; never changed
    tenants/NAME/              mounted read-only in the tenant's container
        record.json            the Tenant; the other files follow from it
        libfairslice.so        a hard link into lib/
        limits                 what the interposer enforces
        locks                  empty: the tenant's processes hold locks on it
        ld.so.preload          mounted as /etc/ld.so.preload
        arbiter.sock           made by the arbiter

The kubelet replays an Allocate reply at every start of the container, so these paths outlive the agent.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fairslice.core.errors import InputError
from fairslice.core.tenants import Enforcement, Tenant

log = logging.getLogger(__name__)

LIBRARY, LOCKS, PRELOAD = "libfairslice.so", "locks", "ld.so.preload"
CONTAINER_FOLDER = Path("/.fairslice")

_RECORD, _LIMITS = "record.json", "limits"
_FLOCK = struct.Struct("hhqqi4x")
_LOCKED_BYTES = 2048  # a byte for each process; see ledger.c
_NO_QUOTA_BYTES = 10**17


class _Record(BaseModel):
    version: Literal[1]
    tenant: Tenant


class Store:
    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir
        self._tenants, self._libraries = state_dir / "tenants", state_dir / "lib"
        try:
            for folder in (self._tenants, self._libraries):
                folder.mkdir(parents=True, exist_ok=True)
            self._tenants.chmod(0o711)  # whoever knows a tenant's name can speak for it
            self._lock = (state_dir / "agent.lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._library_content = (resources.files("fairslice") / "_native" / LIBRARY).read_bytes()
            self._library = self._library_path(self._library_content)
            _replace(self._library, self._library_content, 0o755)
        except BlockingIOError:
            raise InputError(f"another agent is using {state_dir}: stop it, or change --state-dir") from None
        except OSError as error:
            raise InputError(f"cannot use {state_dir}: {error.strerror}; change --state-dir") from None
        self._check_library()

    def folder(self, name: str) -> Path:
        return self._tenants / name

    def load(self, enforcement: Enforcement) -> list[Tenant]:
        tenants = []
        for folder in self._tenants.iterdir():
            try:
                tenant = _Record.model_validate_json((folder / _RECORD).read_bytes()).tenant
                tenant = replace(tenant, enforcement=enforcement)
                self.save(tenant)  # a crash may have come between the record and what follows from it
                tenants.append(tenant)
            except (OSError, ValidationError) as error:
                # Its container may be running. Its own files go on holding it to its quota.
                log.error("left %s alone, as its record cannot be used: %s", folder, error)
        return tenants

    def save(self, tenant: Tenant) -> None:
        folder = self.folder(tenant.name)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
        _replace(folder / _RECORD, _Record(version=1, tenant=tenant).model_dump_json().encode(), 0o600)
        _replace(folder / _LIMITS, _limits_text(tenant).encode(), 0o644)
        self._link_library(folder / LIBRARY)
        # These two are held by inode, through locks and a bind mount, so they are written in place.
        _overwrite(folder / LOCKS, b"")
        _overwrite(
            folder / PRELOAD, f"{CONTAINER_FOLDER / LIBRARY}\n".encode() if tenant.intercepted else b""
        )

    def remove(self, name: str) -> None:
        shutil.rmtree(self.folder(name), ignore_errors=True)
        with contextlib.suppress(OSError):  # only tidying
            for library in self._libraries.iterdir():
                if library != self._library and library.stat().st_nlink == 1:
                    library.unlink()

    def user_pids(self, name: str) -> set[int]:
        """The tenant's live processes, found by their locks. One whose PID cannot be told is 0 or -1."""
        pids, spans = set(), [(0, _LOCKED_BYTES)]
        with contextlib.suppress(FileNotFoundError), (self.folder(name) / LOCKS).open("rb") as locks:
            while spans:
                start, end = spans.pop()
                question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
                kind, _, byte, _, pid = _FLOCK.unpack(fcntl.fcntl(locks, fcntl.F_GETLK, question))
                if kind != fcntl.F_UNLCK:
                    pids.add(pid)
                    byte = max(byte, start)
                    spans += [span for span in ((start, byte), (byte + 1, end)) if span[0] < span[1]]
        return pids

    def _link_library(self, link: Path) -> None:
        """A tenant keeps the build that it began with, unless that is damaged."""
        if link.exists() and self._library_path(link.read_bytes()).exists():
            return
        _replace(self._library, self._library_content, 0o755)
        draft = link.with_name(f".{link.name}")
        draft.unlink(missing_ok=True)
        draft.hardlink_to(self._library)
        draft.replace(link)

    def _library_path(self, content: bytes) -> Path:
        return self._libraries / f"libfairslice-{hashlib.sha256(content).hexdigest()[:16]}.so"

    def _check_library(self) -> None:
        """The loader skips a preloaded library that it cannot load, and the program then runs unlimited."""
        code = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).cuMemAlloc_v2"
        trial = subprocess.run([sys.executable, "-I", "-S", "-c", code, self._library], capture_output=True)
        if trial.returncode != 0:
            raise InputError(
                f"the interposer does not load from {self.state_dir}, so nothing would be enforced: choose a "
                "--state-dir that is not mounted noexec or, if it is not, install fairslice again"
            )


def _limits_text(tenant: Tenant) -> str:
    limit, quotas_bytes = tenant.share.limit, tenant.quota_bytes
    if tenant.enforcement != "enforce":
        limit, quotas_bytes = 1, dict.fromkeys(quotas_bytes, _NO_QUOTA_BYTES)
    lines = ["fairslice-limits 1", f"time-limit-ppm {max(1, round(limit * 1_000_000))}"]
    lines += [f"gpu {gpu} {quota_bytes}" for gpu, quota_bytes in quotas_bytes.items()]
    return "\n".join([*lines, "end\n"])


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _replace(path: Path, content: bytes, mode: int) -> None:
    if not _holds(path, content):
        draft = path.with_name(f".{path.name}")
        draft.write_bytes(content)
        draft.chmod(mode)
        draft.replace(path)


def _overwrite(path: Path, content: bytes) -> None:
    if not _holds(path, content):
        path.write_bytes(content)
        path.chmod(0o644)
