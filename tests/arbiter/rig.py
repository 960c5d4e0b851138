"""The real arbiter with no agent, so that a test can read what it counts and choose its limits."""

import dataclasses
import json
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

from fairslice.core.allocation.slices import slice_ids
from fairslice.core.shares import Share
from fairslice.core.tenants.edits import prepend_paths
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import GIB
from fairslice.node.state import store
from fairslice.sim.machine import Card, Machine
from hack.cluster.waiting import wait_until
from hack.harness import rogue
from hack.harness.standalone import WORKLOAD, Program
from tests.tenants import tenant_of_slices

QUOTA_BYTES = 2 * GIB

# Evaluates each line that it reads, and answers in JSON.
PUPPET = """
import json, os, sys
from fairslice.sim.workload import Gpu
gpu = Gpu()
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""


class Rig:
    def __init__(self, folder, **variables):
        self.machine = Machine.create(folder / "driver", [Card(16 * GIB)])
        self.store, self.log_path = store.Store(folder / "state"), folder / "arbiter.log"
        self._programs, self._usages = [], {}
        ours, theirs = socket.socketpair()
        with ours, theirs, self.log_path.open("w") as log:
            self._control = ours.makefile("rw")
            self.arbiter = subprocess.Popen(
                [sys.executable, "-m", "fairslice.arbiter", "{}"],
                stdin=theirs,
                stderr=log,
                env=os.environ | variables,
            )

    def close(self):
        for program in self._programs:
            program.end()
        self._control.close()
        self.arbiter.kill()
        self.arbiter.wait()

    def admit(self, name, guarantee=0.4, limit=1.0):
        share, gpu = Share.of_time(guarantee, limit), self.machine.uuids[0]
        self.store.write_tenant(tenant_of_slices(name, 1, 0, tuple(slice_ids(gpu, 8)), 0.1, share))
        self.ask(
            "put", name=name, folder=str(self.store.folder(name)), gpus=[gpu], share=dataclasses.asdict(share)
        )
        return name

    def ask(self, op, **arguments):
        print(json.dumps({"op": op, **arguments}), file=self._control, flush=True)
        return next(line for line in map(json.loads, self._control) if not isinstance(line, str))

    def usage(self, name):
        """Since the tenant began."""
        for each, (fields,) in self.ask("usage").items():
            self._usages[each] = self._usages.get(each, Usage()).then(Usage.from_json(fields))
        return self._usages[name]

    def start(self, name, *command):
        ours = self.machine.environment() | {"LD_PRELOAD": str(self.store.folder(name) / store.LIBRARY)}
        self._programs.append(Program(command, prepend_paths(os.environ, ours)))
        return self._programs[-1]

    def busy(self, name):
        program = self.start(name, *WORKLOAD, "--kernel-us=1000")
        program.hear()
        return program

    def puppet(self, name):
        program = self.start(name, sys.executable, "-c", PUPPET)
        ask(program, "0")
        return program

    def dial(self, name):
        return rogue.dial(self.store.folder(name))

    def kernels_done(self, program):
        return self.machine.snapshot().process(program.pid).kernels_done

    def see_advance(self, program, kernels=100):
        goal = self.kernels_done(program) + kernels
        wait_until("the program advances", lambda: self.kernels_done(program) >= goal)

    def open_files(self):
        return len(list(Path(f"/proc/{self.arbiter.pid}/fd").iterdir()))

    def limit_files(self, count):
        resource.prlimit(self.arbiter.pid, resource.RLIMIT_NOFILE, (count, count))

    def cpu_ns(self):
        return int(Path(f"/proc/{self.arbiter.pid}/schedstat").read_text().split()[0])


def ask(program, expression):
    program.tell(expression)
    return program.hear()
