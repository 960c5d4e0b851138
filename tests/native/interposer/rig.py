"""Runs test code inside a tenant. Like the code that it runs, it imports no pytest."""

import importlib
import os
import pickle
import signal
import traceback
from pathlib import Path

from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Machine
from tests.native.simgpu.children import Child
from tests.native.simgpu.client import CONTEXT_BYTES, ok

QUOTA_BYTES = 2 * GIB
ROOM_BYTES = QUOTA_BYTES - CONTEXT_BYTES  # what one process can allocate
HANG_S = 120


class Tenant:
    """An idle command under `fairslice run`, and any further processes of the same tenant."""

    def __init__(self, node, flags):
        self.machine = node.machine
        self.first = Child(node.machine, prefix=node.run_command(flags))
        self.environment = self.first.call(_environment)
        self.folder = Path(self.environment["LD_PRELOAD"]).parent
        self._children = [self.first]

    def process(self, **options):
        self._children.append(Child(self.machine, **self.environment | options))
        return self._children[-1]

    def run(self, body, *arguments, **environment):
        """Calls `body(machine, *arguments)` in a fresh process, forked so that it costs no start-up."""
        name = body.__module__, body.__name__
        return self.first.call(_run_forked, name, self.machine.root, arguments, environment)

    def end(self):
        while self._children:
            self._children.pop().kill()


def in_tenant(body):
    """Makes a test of a function that takes the machine, and runs in a tenant with a quota of 2 GiB."""

    def test(tenant):
        tenant.run(body)

    test.body = body
    return test


def in_both_stream_modes(body):
    """The same, once with the legacy default stream and once with cuda-bindings on the per-thread twins."""

    def test(tenant, stream_mode):
        tenant.run(body, **stream_mode)

    test.body = body
    return test


def held_bytes(machine, gpu=0):
    """What this process has of the card, by the card's ledger."""
    return machine.snapshot(gpu).process(os.getpid()).memory_bytes


def charged_bytes():
    """What the tenant is told that it has of the current context's card."""
    return ok(cu.cuDeviceTotalMem(ok(cu.cuCtxGetDevice()))) - ok(cu.cuMemGetInfo())[0]


def accounted_mib(machine):
    """What this process has beyond one context, once the card and the quota are seen to agree on it."""
    charged = charged_bytes()
    assert charged == held_bytes(machine)
    return (charged - CONTEXT_BYTES) / MIB


def peak_bytes(machine):
    return machine.snapshot().process(os.getpid()).peak_memory_bytes


def forked(function, *arguments):
    """Starts the function in a child of fork(). Returns what waits for its result."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        signal.alarm(HANG_S)
        try:
            reply = None, function(*arguments)
        except BaseException as error:
            report = traceback.TracebackException.from_exception(error, capture_locals=True)
            reply = "".join(report.format()), None
        os.write(writer, pickle.dumps(reply))
        os._exit(0)
    os.close(writer)

    def result():
        with os.fdopen(reader, "rb") as pipe:
            reply = pickle.load(pipe) if pipe.peek(1) else None
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        failure, value = reply or (f"the process ended with status {status}", None)
        assert not failure, failure
        return value

    return result


def _environment():
    return dict(os.environ)


def _run_forked(name, root, arguments, environment):
    found = getattr(importlib.import_module(name[0]), name[1])

    def run():
        os.environ.update(environment)
        return getattr(found, "body", found)(Machine(root), *arguments)

    return forked(run)()
