"""Runs test code in child processes, since a process can load only one driver and only once.

This module and the tests that use it import no pytest, which would double each child's start-up.
"""

import importlib
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

from fairslice.sim.machine import Machine

REPOSITORY = Path(__file__).resolve().parents[3]


class Child:
    """A Python process on a machine, which calls module-level functions on request."""

    def __init__(self, machine, prefix=(), **environment):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "tests.native.simgpu.children"],
            cwd=REPOSITORY,
            env={"PATH": os.environ["PATH"], **machine.environment(), **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self.process.pid

    def send(self, function, *arguments):
        pickle.dump((function.__module__, function.__name__, arguments), self.process.stdin)
        self.process.stdin.flush()

    def receive(self):
        failure, result = pickle.load(self.process.stdout)
        assert not failure, failure
        return result

    def call(self, function, *arguments):
        self.send(function, *arguments)
        return self.receive()

    def exit(self):
        self.process.communicate()

    def kill(self):
        self.process.kill()
        self.process.__exit__(None, None, None)


def in_child(body):
    """Makes a test of a function that takes the machine and runs in a child."""

    def test(machine, start):
        start().call(_run_body, body.__module__, body.__name__, machine.root)

    test.body = body
    return test


def in_both_stream_modes(body):
    """The same, once with the legacy default stream and once with cuda-bindings on the per-thread twins."""

    def test(machine, start, per_thread):
        child = start(CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=str(int(per_thread)))
        child.call(_run_body, body.__module__, body.__name__, machine.root)

    test.body = body
    return test


def _find(module, name):
    return getattr(importlib.import_module(module), name)


def _run_body(module, name, root):
    _find(module, name).body(Machine(root))


def _serve():
    while sys.stdin.buffer.peek(1):
        module, name, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, _find(module, name)(*arguments)
        except Exception as error:
            report = traceback.TracebackException.from_exception(error, capture_locals=True)
            reply = "".join(report.format()), None
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
