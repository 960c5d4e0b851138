#!/usr/bin/env python3
"""The archive's `run`. It unpacks the kit's wheels into a temporary folder, and runs the kit from there.

It needs no pip. What it unpacks comes first on the path, since this Python may have a grpcio, a protobuf or
an nvidia-ml-py that is too old for fairslice, and its frameworks are still found behind it.
"""

import os
import platform
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NoReturn

KIT = Path(__file__).resolve().parent


def refuse(cause: str) -> NoReturn:
    print(f"Error: {cause}", file=sys.stderr)
    sys.exit(2)


def unpack(wheel: Path, site: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                path = Path(archive.extract(member, site))
                if member.external_attr >> 16 & 0o100:
                    path.chmod(0o755)
    except zipfile.BadZipFile:
        refuse(f"{wheel} is damaged: copy the archive again")
    except OSError as error:
        refuse(f"cannot unpack {wheel.name} into {site}: {error.strerror}; set TMPDIR to another folder")


def main() -> None:
    began_s = time.monotonic()
    here = f"{platform.machine()}-python{sys.version_info.major}.{sys.version_info.minor}"
    if not (KIT / "wheels" / here).is_dir():
        offered = " and ".join(sorted(path.name for path in KIT.glob("wheels/*-python*"))) or "nothing"
        refuse(
            f"this is {here}, and the kit was made for {offered}: start `run` with such a Python, "
            "or make a kit for this one with `make gpu-kit ARGS=--python=VERSION`"
        )
    with tempfile.TemporaryDirectory(prefix="fairslice-gpu-kit-") as folder:
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            refuse(f"{Path(folder).parent} is mounted noexec: set TMPDIR to another folder")
        site = Path(folder, "site")
        for wheel in [*KIT.glob("wheels/*.whl"), *KIT.glob(f"wheels/{here}/*.whl")]:
            unpack(wheel, site)
        shutil.copytree(KIT / "steps", site, dirs_exist_ok=True, copy_function=shutil.copyfile)
        sys.path.insert(0, str(site))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

        from hack.gpu_kit.command import command

        command(prog_name="run", obj=(Path(folder), began_s))


if __name__ == "__main__":
    main()
