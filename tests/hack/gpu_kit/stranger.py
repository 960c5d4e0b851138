"""A user who is not root, has no network, and has a Python with no packages: not even pip."""

import functools
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.native.tools import program, unavailable

NOBODY = 65534


class Python(NamedTuple):
    path: str
    version: str


def confinement() -> list[str]:
    """A new network namespace has only a loopback."""
    loopback = ["sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "sh"]
    if os.geteuid() != 0:
        return [program("unshare"), "--user", "--map-current-user", "--keep-caps", "--net", *loopback]
    identity = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return [program("unshare"), "--net", *loopback, program("setpriv"), *identity, "env"]


@functools.cache
def find_python() -> Python:
    """Ours may lie in root's home."""
    script = "import sys; assert sys.version_info >= (3, 11); print('%d.%d' % sys.version_info[:2])"
    for path in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        result = subprocess.run([*confinement(), path, "-Ic", script], capture_output=True, text=True)
        if result.returncode == 0:
            break
    else:
        unavailable(f"another user cannot run Python 3.11 or later in a network namespace: {result.stderr}")
    return Python(path, result.stdout.strip())


class Stranger:
    def __init__(self, home: Path, archive_name: str) -> None:
        self.home, self.scratch, self.report = home, home / "scratch", home / "fairslice-gpu-kit.md"
        self.environment = {"PATH": f"{home}/venv/bin:/usr/bin:/bin", "TMPDIR": str(self.scratch)}
        home.chmod(0o777)
        script = 'mkdir scratch && tar xzf "$0" && "$1" -m venv --without-pip venv'
        with self._start("sh", "-c", script, archive_name, find_python().path) as process:
            complaints = process.communicate()[1]
        assert process.returncode == 0, complaints

    def start(self, flags: str) -> subprocess.Popen[str]:
        return self._start("fairslice-gpu-kit/run", *flags.split())

    def run(self, flags: str) -> subprocess.CompletedProcess[str]:
        with self.start(flags) as process:
            try:
                output, errors = process.communicate()
            finally:
                process.terminate()
        return subprocess.CompletedProcess(flags, process.returncode, output, errors)

    def leftovers(self) -> list[Path]:
        """The kit's temporary files, and its processes."""
        found = list(self.scratch.iterdir())
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if bytes(self.scratch) in (process / "environ").read_bytes():
                    found.append(process)
        return found

    def _start(self, *command: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*confinement(), *command],
            cwd=self.home,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
