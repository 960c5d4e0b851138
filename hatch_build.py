"""Builds the C libraries and the gRPC stubs into the package.

pip runs this as a hatchling hook. In a checkout, `python hatch_build.py [PART...]` rebuilds in place.
`CC` names another compiler than zig's; `CFLAGS` adds flags.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "agent/native"
PACKAGE = ROOT / "agent/fairslice"
NATIVE = PACKAGE / "_native"

FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Wshadow", "-fPIC", "-fvisibility=hidden"]


def zig(processor: str) -> list[str]:
    # The interposer loads into users' images, so it must need no newer glibc than the oldest of them.
    return [sys.executable, "-m", "ziglang", "cc", "-target", f"{processor}-linux-gnu.2.17"]


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", "")) or zig(platform.machine())
    return [*chosen, *FLAGS, *shlex.split(os.environ.get("CFLAGS", ""))]


def nvidia_includes() -> list[str]:
    """Flags that find NVIDIA's headers in its own wheels. Their licence keeps them out of this tree."""
    flags = []
    for wheel, header in [("nvidia-cuda-runtime", "cuda.h"), ("nvidia-nvml-dev", "nvml.h")]:
        found = next(file for file in distribution(wheel).files or [] if file.name == header)
        flags += ["-isystem", str(Path(found.locate()).parent)]
    return flags


def link_library(cc: Sequence[str], output: Path, sources: Iterable[Path], *flags: str) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place: overwriting a library crashes the processes that have it mapped.
    draft = output.with_name(f".{os.getpid()}.{output.name}")
    command = [*(cc or compiler()), *nvidia_includes()]
    command += ["-shared", f"-Wl,-soname,{output.name}", *flags, *map(str, sorted(sources))]
    subprocess.run([*command, "-o", str(draft), "-ldl", "-lpthread"], check=True)
    draft.replace(output)


def build_interposer(
    cc: Sequence[str] = (), folder: Path = NATIVE, name: str = "libfairslice.so", *flags: str
) -> None:
    link_library(
        cc,
        folder / name,
        (SOURCES / "interposer").glob("*/*.c"),
        f"-I{SOURCES}/interposer",
        "-Wl,-z,nodelete",
        "-Wl,-Bsymbolic",
        f"-Wl,--version-script={SOURCES}/interposer/exports/versions.map",
        *flags,
    )


def driver_symbols() -> set[str]:
    """Each name under which NVIDIA's headers declare a call of the driver."""
    text = "".join(path.read_text() for path in Path(nvidia_includes()[1]).glob("cuda*.h"))
    symbols = set(re.findall(r"CUresult\s+CUDAAPI\s+(cu[A-Z]\w+)\s*\(", text))
    for mode, symbol in re.findall(r"#\s*define\s+cu[A-Z]\w+\s+(?:__CUDA_API_(PT..)\()?(cu[A-Z]\w+)", text):
        symbols |= {symbol, f"{symbol}_{mode.lower()}" if mode else symbol}
    return symbols | {"cuProfilerStart", "cuProfilerStop"}


def build_elastic_interposer(cc: Sequence[str] = (), folder: Path = NATIVE) -> None:
    """The build for containers that may be suspended, which wraps every call."""
    table = (SOURCES / "interposer/base/hooks.def").read_text()
    rows = re.findall(r"^(?:HOOK|PER_THREAD)\((\w+), (\w*), \d+(?:, (\w+))?\)", table, re.MULTILINE)
    unhooked = sorted(driver_symbols() - set(map("".join, rows)))
    with tempfile.TemporaryDirectory() as generated:
        Path(generated, "unhooked_calls.def").write_text("".join(f"CALL({name})\n" for name in unhooked))
        build_interposer(cc, folder, "libfairslice-elastic.so", "-DWRAPS_EVERY_CALL", f"-I{generated}")


def build_simgpu(cc: Sequence[str] = (), folder: Path = NATIVE / "simgpu") -> None:
    shared = list((SOURCES / "simgpu").glob("*.c"))
    libraries = {"libcuda.so.1": "cuda", "libnvidia-ml.so.1": "nvml", "libsimgpu-control.so": "control"}
    for name, part in libraries.items():
        sources = [*shared, *(SOURCES / "simgpu" / part).rglob("*.c")]
        # Without -Bsymbolic, cuGetProcAddress would hand out an interposer's exports as the driver's own.
        link_library(cc, folder / name, sources, "-Wl,-Bsymbolic", "-Wl,-z,nodelete", "-Wl,-z,defs")


def build_preload_hook() -> None:
    draft = NATIVE / f".{os.getpid()}.merge-preload"
    draft.parent.mkdir(exist_ok=True)
    subprocess.run([*compiler(), str(SOURCES / "preload_hook/merge.c"), "-o", str(draft)], check=True)
    draft.replace(NATIVE / "merge-preload")


def build_protos() -> None:
    (PACKAGE / "_proto").mkdir(exist_ok=True)
    (PACKAGE / "_proto/__init__.py").touch()
    outputs = [f"--{kind}_out=agent" for kind in ("python", "pyi", "grpc_python")]
    protos = sorted(f"protos/{path.name}" for path in (ROOT / "protos").glob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Ifairslice/_proto=protos"]
    subprocess.run([*protoc, *outputs, *protos], check=True, cwd=ROOT)


PARTS: dict[str, Callable[[], None]] = {
    "protos": build_protos,
    "interposer": build_interposer,
    "elastic-interposer": build_elastic_interposer,
    "preload-hook": build_preload_hook,
    "simgpu": build_simgpu,
}


class BuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for build in PARTS.values():
            build()
        # The libraries do not link to Python, so one wheel serves every Python version.
        system = "linux" if os.environ.get("CC") else "manylinux2014"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{system}_{platform.machine()}"


if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
