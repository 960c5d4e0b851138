"""The state folder.

    agent.lock                 held by the agent that uses this folder
    gpus.json, usage.json      the cards and their faults; the counters
    loans.json                 how each card did in the self-test of loans
    driver/, merge-preload     links to the node's driver; the hook that the agent's CDI file names
    mps.json, mps/             the GPUs that need an MPS daemon; their pipes, logs and problems
    lib/libfairslice-HASH.so   each build of the interposer that a tenant still uses; never changed
    tenants/NAME/              mounted read-only in the tenant's container
        record.json            the Tenant; the other files follow from it
        libfairslice.so        a hard link into lib/; likewise libfairslice-elastic.so, if it may sleep
        limits                 what the interposer enforces
        locks                  empty: the tenant's processes hold locks on it
        ld.so.preload          mounted as /etc/ld.so.preload. No container starts without it,
                               so it is made last and removed first.
        guard, etc, cdi/       an empty file, a link to /etc and an empty folder: places for mounts
        arbiter.sock           made by the arbiter

The kubelet replays an Allocate reply at every start of the container, so these paths outlive the agent.
"""

import asyncio
import contextlib
import errno
import fcntl
import logging
import os
import shutil
import struct
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from fairslice.core.errors import InputError
from fairslice.core.tenants.limits import Limits, limits_text
from fairslice.core.tenants.tenant import Enforcement, Tenant
from fairslice.node.state.disk import Disk, holds, replace_file, sync
from fairslice.node.state.libraries import ELASTIC_LIBRARY, Libraries
from fairslice.node.state.libraries import LIBRARY as LIBRARY
from fairslice.node.state.mps_paths import pipes_of
from fairslice.node.state.records import Record, TenantRecord

log = logging.getLogger(__name__)

LOCKS, PRELOAD, GUARD, ETC_LINK, CDI_FOLDER = "locks", "ld.so.preload", "guard", "etc", "cdi"
CONTAINER_FOLDER = Path("/.fairslice")

_LIMITS = "limits"
_FLOCK = struct.Struct("hhqqi4x")
# A byte for each process that has joined the ledger, and one for each that has started; see ledger.c.
_JOINED_BYTES, _STARTED_BYTES = (0, 2048), (2048, 3072)
# These may pass, and the tenants that there are need their turns meanwhile.
_DISK_TROUBLES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)

R = TypeVar("R", bound=Record)


class Store:
    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir
        self.boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.disk = Disk(state_dir)
        self.damaged: set[str] = set()  # the tenants whose record cannot be used
        self._tenants, self._libraries = state_dir / "tenants", Libraries(state_dir / "lib")
        self.on_saved: Callable[[Tenant], None] = lambda tenant: None
        self._lock: int | None = None
        try:
            state_dir.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(state_dir / "agent.lock", os.O_RDONLY | os.O_CREAT, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._prepare()
        except BlockingIOError:
            raise InputError(f"another agent is using {state_dir}: stop it, or change --state-dir") from None
        except OSError as error:
            if self._lock is None or error.errno not in _DISK_TROUBLES:
                raise InputError(f"cannot use {state_dir}: {error.strerror}; change --state-dir") from None
            self.disk.fail(error)
            self.disk.soon("", self._prepare)

    def folder(self, name: str) -> Path:
        return self._tenants / name

    @cached_property
    def _elastic_libraries(self) -> Libraries:
        """Most nodes never need this build, so it is read and installed at its first use."""
        return Libraries(self.state_dir / "lib", ELASTIC_LIBRARY)

    def _folder_text(self, name: str) -> str:
        """For what goes through every tenant: making a Path costs more than the system call."""
        return f"{self._tenants}/{name}"

    def mps_pipes(self, tenant: Tenant) -> Path | None:
        return pipes_of(self.state_dir, tenant.mps_gpu) if tenant.mps_gpu else None

    def read(self, kind: type[R], folder: Path | None = None) -> R | None:
        path = (folder or self.state_dir) / kind.FILE
        try:
            return kind.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            pass
        except OSError as error:
            log.error("cannot read %s: %s", path, error.strerror)
        except ValidationError as error:
            log.error("%s is damaged, or of a later release: %s", path, error.errors()[0]["msg"])
        return None

    def write_soon(self, record: Record) -> None:
        self.disk.soon(record.FILE, lambda: _write(self.state_dir, record, durable=True))

    def write_now(self, record: Record) -> asyncio.Future[bool]:
        """It then outlasts the agent, but perhaps not a power cut."""
        return self.disk.now(lambda: _write(self.state_dir, record))

    # Tenants

    def load(self, enforcement: Enforcement) -> list[Tenant]:
        tenants = []
        for folder in self._tenants.glob("*/"):
            record = self.read(TenantRecord, folder)
            if record and record.tenant.name == folder.name:
                tenants.append(replace(record.tenant, enforcement=enforcement))
                try:
                    self.write_tenant(tenants[-1])  # a crash may have come between one file and the next
                except OSError as error:
                    self.disk.fail(error)
                    self.save(tenants[-1])
            elif any((folder / name).is_file() for name in (TenantRecord.FILE, _LIMITS)):
                self.damaged.add(folder.name)  # its container may be running, held by its own files
            else:
                self.remove(folder.name)
        self.disk.soon("lib", self._libraries.remove_unused)
        return tenants

    def create(self, tenant: Tenant) -> asyncio.Future[bool]:
        """Tells whether its container can start. Nobody need wait for the record to become durable too."""
        self.damaged.discard(tenant.name)
        created = self.disk.now(lambda: self.write_tenant(tenant))
        self.save(tenant)
        return created

    def save(self, tenant: Tenant) -> None:
        def save() -> None:
            record = TenantRecord(version=1, tenant=tenant)
            # No process may read of an allowance that the next agent would not.
            if tenant.elasticity.revision:
                _write(self._make_tenants_folder(tenant), record, durable=True)
                self._write_files(tenant)
            else:
                _write(self._write_files(tenant), record, durable=True)
            sync(self._tenants)

        self.disk.soon(tenant.name, save, lambda: self.on_saved(tenant))

    def remove(self, name: str) -> None:
        def remove() -> None:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                (self.folder(name) / PRELOAD).unlink()
            # Until it hears of the release, the arbiter may make its socket again under our hands.
            shutil.rmtree(self.folder(name), ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.folder(name))
            self._libraries.remove_unused()

        self.damaged.discard(name)
        self.disk.soon(name, remove)

    def missing_files(self, name: str) -> set[str]:
        missing = {TenantRecord.FILE, LIBRARY, _LIMITS, LOCKS, PRELOAD, GUARD, ETC_LINK, CDI_FOLDER}
        with contextlib.suppress(OSError), os.scandir(self._folder_text(name)) as entries:
            missing -= {
                each.name for each in entries if each.is_file() or each.name in (ETC_LINK, CDI_FOLDER)
            }
        return missing

    def limits(self, name: str) -> Limits | None:
        """What holds the tenant now, whatever has become of its record."""
        try:
            return Limits.parse((self.folder(name) / _LIMITS).read_text(errors="replace"))
        except OSError:
            return None

    def created_ns(self, name: str) -> int:
        """By the one file that is never written again. 0 if it has gone."""
        try:
            return (self.folder(name) / LOCKS).stat().st_mtime_ns
        except OSError:
            return 0

    def user_pids(self, name: str) -> set[int]:
        """The tenant's live processes, found by their locks. One whose PID cannot be told is 0 or -1."""
        return self._lock_holders(name, _JOINED_BYTES)

    def started_pids(self, name: str) -> set[int]:
        """Those of them that may take GPU memory. An interposer of version 1 does not show that."""
        return self._lock_holders(name, _STARTED_BYTES)

    def _lock_holders(self, name: str, byte_range: tuple[int, int]) -> set[int]:
        try:
            locks = os.open(f"{self._folder_text(name)}/{LOCKS}", os.O_RDONLY)
        except OSError:
            return set()
        pids, spans = set(), [byte_range]
        with contextlib.suppress(OSError):
            while spans:
                start, end = spans.pop()
                question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
                kind, _, byte, _, pid = _FLOCK.unpack(fcntl.fcntl(locks, fcntl.F_GETLK, question))
                if kind != fcntl.F_UNLCK:
                    pids.add(pid)
                    byte = max(byte, start)
                    spans += [span for span in ((start, byte), (byte + 1, end)) if span[0] < span[1]]
        os.close(locks)
        return pids

    # What follows runs in the disk's threads, or before they start.

    def _prepare(self) -> None:
        _make_folder(self._tenants, 0o711)  # whoever knows a tenant's name can speak for it
        self._libraries.install()

    def write_tenant(self, tenant: Tenant) -> None:
        _write(self._make_tenants_folder(tenant), TenantRecord(version=1, tenant=tenant))
        self._write_files(tenant)

    def _make_tenants_folder(self, tenant: Tenant) -> Path:
        _make_folder(self._tenants, 0o711)
        return _make_folder(self.folder(tenant.name), 0o755)

    def _write_files(self, tenant: Tenant) -> Path:
        folder = self._make_tenants_folder(tenant)
        replace_file(folder / _LIMITS, limits_text(tenant, self.mps_pipes(tenant)).encode(), 0o644)
        self._libraries.link(folder / LIBRARY)
        if tenant.elasticity.consents:
            self._elastic_libraries.link(folder / ELASTIC_LIBRARY)
        _overwrite(folder / LOCKS, b"")
        if tenant.misnumbered:  # then its container cannot start
            (folder / GUARD).unlink(missing_ok=True)
        else:
            _overwrite(folder / GUARD, b"")
        _make_folder(folder / CDI_FOLDER, 0o755)
        if not (folder / ETC_LINK).is_symlink():
            with contextlib.suppress(FileExistsError):  # both of the disk's threads come here
                (folder / ETC_LINK).symlink_to("/etc")
        _overwrite(
            folder / PRELOAD,
            f"{CONTAINER_FOLDER / library_of(tenant)}\n".encode() if tenant.intercepted else b"",
        )
        return folder


def library_of(tenant: Tenant) -> str:
    """The build of the interposer that its next process loads."""
    return ELASTIC_LIBRARY if tenant.elasticity.consents else LIBRARY


def _write(folder: Path, record: Record, durable: bool = False) -> None:
    replace_file(folder / record.FILE, record.model_dump_json().encode(), 0o600, durable)


def _make_folder(path: Path, mode: int) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    if path.stat().st_mode & 0o777 != mode:
        path.chmod(mode)
    return path


def _overwrite(path: Path, content: bytes) -> None:
    """For a file that is held by its inode, through locks or a bind mount."""
    if not path.is_file():
        replace_file(path, content, 0o644)
    elif not holds(path, content):
        path.write_bytes(content)
