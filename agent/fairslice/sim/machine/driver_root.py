"""Lays out a simulated machine's folder as an installer lays out a driver's."""

import filecmp
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fairslice.core.errors import InputError
from fairslice.gpu.driver_files import ENTRY_LIBRARIES
from fairslice.sim.machine import ledger


def install(root: Path, specs: list[ledger.CardSpec]) -> None:
    """A ledger that has the same cards is kept, and with it the processes that run there."""
    control = root / "dev/nvidiactl"
    if control.exists() and not control.is_file():
        raise InputError(f"{control} is a real device: choose another folder for the simulated machine")
    for folder in (root / "lib", root / "bin", root / "dev"):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o755)
    _install_libraries(root / "lib")
    _install_mps(root / "bin")
    _install_devices(root / "dev", specs)
    _install_capabilities(root, [spec for spec in specs if spec.instance_id])


@contextmanager
def _replacing(path: Path, mode: int) -> Iterator[Path]:
    """Yields a draft that then takes the path's place. Processes that have the old file mapped keep it."""
    draft = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield draft
        draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _install_libraries(folder: Path) -> None:
    for name in ENTRY_LIBRARIES:
        source, target = ledger.LIBRARIES / name, folder / name
        if not (target.exists() and filecmp.cmp(source, target, shallow=False)):
            with _replacing(target, 0o755) as draft:
                shutil.copyfile(source, draft)


def _install_mps(folder: Path) -> None:
    with _replacing(folder / "nvidia-cuda-mps-control", 0o755) as draft:
        draft.write_text(f"#!{sys.executable} -IS\n{Path(__file__).with_name('mps_control.py').read_text()}")


def _install_capabilities(root: Path, instances: list[ledger.CardSpec]) -> None:
    if not instances:
        return
    minors = {
        f"gpu{spec.minor}/gi{spec.instance_id}/{name}": spec.capability + offset
        for spec in instances
        for offset, name in enumerate(("access", "ci0/access"))
    }
    table, devices = root / "proc/driver/nvidia-caps/mig-minors", root / "dev/nvidia-caps"
    for folder in (table.parent, devices):
        folder.mkdir(parents=True, exist_ok=True)
    table.write_text("".join(f"{name} {minor}\n" for name, minor in minors.items()))
    for minor in minors.values():
        (devices / f"nvidia-cap{minor}").touch(0o444)


def _install_devices(folder: Path, specs: list[ledger.CardSpec]) -> None:
    devices = {folder / f"nvidia{spec.minor}" for spec in specs}
    for path in folder.glob("nvidia[0-9]*"):
        if path not in devices and path.is_file():
            path.unlink()
    for path in devices:
        if not path.exists():
            with _replacing(path, 0o666) as draft:
                draft.touch()

    control = folder / "nvidiactl"
    with suppress(InputError):
        if list(map(bytes, ledger.Ledger(control).specs())) == list(map(bytes, specs)):
            return
    with _replacing(control, 0o666) as draft:
        ledger.format_ledger(draft, specs)
