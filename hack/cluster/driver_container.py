"""Lays out a simulated driver as the GPU Operator's driver container does, and replaces it as an upgrade
does.

python -m hack.cluster.driver_container ROOT NODE VERSION CARDS
"""

import os
import platform
import shutil
import stat
import sys
from pathlib import Path

from fairslice.sim.machine import Machine, parse_cards

ROOT = "/run/nvidia/driver"
VERSION = "580.65.06"


def install(root: Path, node: str, version: str, cards: str) -> None:
    machine = Machine.create(root, parse_cards(cards), node)
    folder = root / f"usr/lib/{platform.machine()}-linux-gnu"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (machine.library_dir / "libnvidia-ptxjitcompiler.so.1").touch()
    for library in machine.library_dir.iterdir():
        build = library.rename(folder / f"{library.name.removesuffix('.1')}.{version}")
        (folder / library.name).symlink_to(build.name)
    (folder / "libc.so.6").touch()  # it is a whole distribution, of which only the driver may be used
    if not (root / "dev/nvidia-uvm").exists():  # a real device node, if only another /dev/null
        os.mknod(root / "dev/nvidia-uvm", stat.S_IFCHR, os.makedev(1, 3))
        (root / "dev/nvidia-uvm").chmod(0o666)


if __name__ == "__main__":
    install(Path(sys.argv[1]), *sys.argv[2:])
