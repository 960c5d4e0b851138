"""Tenants that give the real arbiter nonsense, in messages and status pages, harm only themselves."""

import os
import socket
import struct
import time
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

import pytest

from fairslice.arbiter import wire
from hack.cluster.waiting import wait_until
from hack.harness import nonsense, rogue
from hack.harness.standalone import WORKLOAD

STEPS = 20_000
STATUS_WORDS = 63  # all that concerns a tenant with one GPU


class BrokenProcess:
    """Speaks the protocol just well enough to be given turns."""

    def __init__(self, folder, chance):
        self._folder, self._chance = folder, chance
        self._page = os.memfd_create("status")
        self._sock = None
        self._serial = self.orders_heard = 0

    def act(self):
        acts = [self._report, self._listen, self._scribble, self._resize, self._hang_up]
        try:
            self._chance.choices(acts, [50, 50, 30, 1, 1])[0]() if self._sock else self._dial()
        except BlockingIOError:
            pass
        except ConnectionError:
            self._hang_up()

    def close(self):
        self._hang_up()
        os.close(self._page)

    def _dial(self):
        self._sock = rogue.dial(self._folder)
        self._sock.setblocking(False)
        hello = nonsense.message(self._chance, [nonsense.HELLO], 0, malformed_part=0.1)
        pages = [[self._page]] * 8 + [[], [self._page] * 3, [self._sock.fileno()]]
        socket.send_fds(self._sock, [hello], self._chance.choice(pages))

    def _report(self):
        kinds = [nonsense.REPORT] * 200 + [nonsense.REFUSED] * 5 + [nonsense.HELLO, nonsense.ORDER]
        self._sock.send(nonsense.message(self._chance, kinds, self._serial, malformed_part=0.01))

    def _listen(self):
        while data := self._sock.recv(wire.MESSAGE_BYTES):
            _, kind, _, serial, _, _ = nonsense.MESSAGE.unpack(data)
            if kind == nonsense.ORDER:
                self._serial = serial
                self.orders_heard += 1
        self._hang_up()

    def _scribble(self):
        word = struct.pack("=q", nonsense.number(self._chance))
        os.pwrite(self._page, word, len(word) * self._chance.randrange(STATUS_WORDS))

    def _resize(self):
        os.ftruncate(self._page, self._chance.randrange(600))

    def _hang_up(self):
        if self._sock:
            self._sock.close()
        self._sock = None


def tenant_folder(node, flags):
    tenant = node.tenant(flags, "sh", "-c", 'echo "\\"$LD_PRELOAD\\""; exec cat')
    return Path(tenant.hear()).parent


def open_files(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


@pytest.mark.slow
def test_the_arbiter_outlives_nonsense_and_serves_an_honest_neighbour_throughout(make_node):
    node, chance = make_node(), Random(1)
    node.start_agent()
    neighbour = node.tenant("--memory 1Gi --time-share 0.5", *WORKLOAD, "--kernel-us=500")
    neighbour.hear()
    kinds = ("--time-share 0.1", "--time-share 0.1 --latency-sensitive", "--time-share 0 --time-limit 0.3")
    folders = [tenant_folder(node, f"--memory 1Gi {flags}") for flags in kinds]
    arbiter = node.arbiter_pid()
    files_before, before = open_files(arbiter), node.machine.snapshot()

    with ExitStack() as stack:
        broken = [stack.enter_context(closing(BrokenProcess(folder, chance))) for folder in folders * 2]
        for step in range(1, 10 * STEPS):
            # On a busy machine the arbiter gives fewer orders in as many steps.
            if step > STEPS and sum(process.orders_heard for process in broken) > 100:
                break
            chance.choice(broken).act()
            if step % 10 == 0:
                time.sleep(0.001)  # turns end by the clock
            if step % (STEPS // 20) == 0:
                assert node.get("/metrics"), node.log_path.read_text()[-2000:]
        after = node.machine.snapshot()

    assert "Traceback" not in node.log_path.read_text(), node.log_path.read_text()[-2000:]
    assert node.arbiter_pid() == arbiter
    busy_ns = after.process(neighbour.pid).busy_ns - before.process(neighbour.pid).busy_ns
    assert sum(process.orders_heard for process in broken) > 100
    assert busy_ns > 0.05 * (after.now_ns - before.now_ns)
    wait_until("the arbiter has closed what it was sent", lambda: open_files(arbiter) <= files_before)
