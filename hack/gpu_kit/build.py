"""Makes the archive: `python -m hack.gpu_kit.build`."""

import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

import hatch_build
from hack.gpu_kit.checks.constants import HEADER
from hack.gpu_kit.native import LIBRARY

NAME = "fairslice-gpu-kit"
MOST_BYTES = 40_000_000
# A standalone agent, `fairslice run` and the doctor import none of these.
LEFT_OUT = {"charset-normalizer", "cryptography", "kubernetes", "numpy", "rich", "tzdata"}
# Wheels for any glibc up to 2.28, which PyTorch's need too.
PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))
HERE = Path(__file__).parent


@click.command()
@click.option(
    "--python",
    "pythons",
    multiple=True,
    default=("3.11", "3.12"),
    show_default=True,
    help="A version of Python that the kit must run on; repeatable.",
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default=f"dist/{NAME}.tar.gz",
    show_default=True,
)
def main(pythons: Sequence[str], output: Path) -> None:
    """Make the GPU kit, from the libraries that are built in this checkout."""
    for python in pythons:
        major, _, minor = python.partition(".")
        if major != "3" or not minor.isdecimal() or int(minor) < 11:
            raise click.BadParameter(f"{python!r}: write 3.11 or later, like 3.12", param_hint="--python")
    pythons = sorted(set(pythons))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, NAME)
        for python in pythons:
            _download(python, root / "wheels" / f"{platform.machine()}-python{python}")
        _add_fairslice(root / "wheels")
        _add_steps(root / "steps/hack/gpu_kit")
        shutil.copy(HERE / "install.py", root / "run")
        (root / "run").chmod(0o755)
        shutil.copy(hatch_build.ROOT / "docs/how-to/gpu-kit.md", root / "README.md")
        draft = Path(scratch, "archive")
        with tarfile.open(draft, "w:gz", compresslevel=1) as archive:  # wheels are compressed already
            archive.add(root, NAME, filter=_for_anyone)
        if (size_bytes := draft.stat().st_size) >= MOST_BYTES:
            raise click.UsageError(
                f"the kit would take {size_bytes / 1e6:.1f} MB, and must stay under {MOST_BYTES / 1e6:.0f}: "
                "name fewer versions with --python"
            )
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(draft, output)
        except OSError as error:
            raise click.UsageError(f"cannot write {output}: {error.strerror}; change --output") from None
    click.echo(f"{output}: {size_bytes / 1e6:.1f} MB, for Python {', '.join(pythons)}")


def _requirements() -> Iterator[str]:
    project = tomllib.loads((hatch_build.ROOT / "pyproject.toml").read_text())["project"]
    return (each for each in project["dependencies"] if Requirement(each).name not in LEFT_OUT)


def _download(python: str, folder: Path) -> None:
    platforms = [f"--platform={name}_{platform.machine()}" for name in PLATFORMS]
    options = ["--only-binary=:all:", f"--python-version={python}", *platforms, f"--dest={folder}"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", *options, *_requirements()]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise click.ClickException(f"pip could not fetch the wheels for Python {python}:\n{result.stderr}")


def _add_fairslice(folder: Path) -> None:
    """Without the build hook, which would replace the libraries under any test that is running."""
    if not (hatch_build.NATIVE / "libfairslice.so").exists():
        raise click.UsageError("the interposer is not built: run `make gpu-kit`")
    project = tomllib.loads((hatch_build.ROOT / "pyproject.toml").read_text())
    del project["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]
    list(
        WheelBuilder(str(hatch_build.ROOT), config=project).build(
            directory=str(folder), versions=["standard"]
        )
    )


def _add_steps(folder: Path) -> None:
    shutil.copytree(
        HERE, folder, ignore=shutil.ignore_patterns("__pycache__", "*.c", "build.py", "install.py")
    )
    (folder.parent / "__init__.py").touch()
    shutil.copy(hatch_build.SOURCES / "simgpu" / HEADER.name, folder / "checks")
    hatch_build.link_library((), folder / LIBRARY.name, [HERE / "native.c"])
    described = subprocess.run(
        "git describe --always --dirty", shell=True, cwd=HERE, capture_output=True, text=True
    )
    (folder / "commit").write_text(described.stdout.strip() or "unknown")


def _for_anyone(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


if __name__ == "__main__":
    main()
