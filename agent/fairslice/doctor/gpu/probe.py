"""Runs a generator in a child process, one step at a time. This module is also the child's program.

A process loads one driver, once, and a failed call can spoil its context, so each experiment gets its own.
"""

import importlib
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

Steps = Iterator[Any]

# Importing PyTorch and compiling its kernels for a new card can take minutes.
STEP_TIMEOUT_S = 300


class ProbeError(Exception):
    """A probe crashed or hung. The message is its last words."""


class Probe:
    def __init__(
        self, prefix: Sequence[str], environment: Mapping[str, str], steps: Callable[..., Steps], *values: Any
    ) -> None:
        """The child waits to be asked for its first step. Values and answers travel as JSON."""
        self._name = steps.__name__
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts until `end`)
        self._process = subprocess.Popen(
            [*prefix, sys.executable, "-P", "-m", __name__, steps.__module__, self._name, json.dumps(values)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        self.pid = self._process.pid

    def step(self) -> Any:
        self.begin_step()
        return self.finish_step()

    def begin_step(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `finish_step` says why
            os.write(self._process.stdin.fileno(), b"\n")

    def finish_step(self) -> Any:
        assert self._process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            if not selector.select(STEP_TIMEOUT_S):
                raise ProbeError(f"{self._name} gave no answer in {STEP_TIMEOUT_S} s")
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        status = self._process.wait()
        self._errors.seek(0)
        last_words = " ".join(self._errors.read().decode(errors="replace").splitlines()[-3:])
        raise ProbeError(f"{self._name} ended with status {status}: {' '.join(last_words.split())}")

    def end(self) -> None:
        if self._process.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
        self._process.__exit__(None, None, None)
        self._errors.close()


def step_together(probes: Sequence[Probe]) -> list[Any]:
    for probe in probes:
        probe.begin_step()
    return [probe.finish_step() for probe in probes]


def _serve(module: str, name: str, values: str) -> None:
    # Libraries print what they like, so the answers get the pipe to themselves.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        steps = getattr(importlib.import_module(module), name)(*json.loads(values))
        for _ in sys.stdin:
            print(json.dumps(next(steps)), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
