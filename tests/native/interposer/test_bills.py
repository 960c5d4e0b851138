"""A bill is the time in which the tenant's own work ran, as the simulated GPU's ledger has it."""

import ctypes
import os
import socket
import threading
import time
from contextlib import chdir, suppress
from functools import partial

import pytest
from cuda.bindings import driver as cu

from hack.cluster.waiting import wait_until
from hack.harness.standalone import WORKLOAD
from tests.native.interposer.rig import forked
from tests.native.simgpu.client import MS, US, kernel, new_stream, ok, open_context, spin, synchronize

pytestmark = [pytest.mark.slow, pytest.mark.alone]

NEIGHBOURS = ["none", "idle", "busy"]


def launch(duration_ns, stream=0, blocks=1):
    ok(
        cu.cuLaunchKernel(
            kernel(b"spin"), blocks, 1, 1, 1024, 1, 1, 0, stream, ((duration_ns,), (ctypes.c_uint64,)), 0
        )
    )


def worked_s(machine, gpu=0):
    synchronize()
    time.sleep(0.3)  # for the last of it to be counted
    return machine.snapshot(gpu).process(os.getpid()).busy_ns / 1e9


def streams_that_overlap(machine):
    open_context()
    streams = [new_stream() for _ in range(8)]
    for _ in range(300):
        for stream in streams:
            launch(800 * US, stream)
        synchronize()
        time.sleep(0.002)
    return worked_s(machine)


def streams_that_do_not(machine):
    open_context()
    for stream in [new_stream() for _ in range(4)] * 400:
        launch(200 * US, stream, blocks=100)
        time.sleep(0.0005)
    return worked_s(machine)


def an_eager_program(machine):
    open_context()
    for _ in range(3000):
        launch(50 * US)
        time.sleep(0.0002)
    return worked_s(machine)


def processes_that_slice_each_other(machine):
    def work(began_s):
        open_context()
        for step in range(25):
            time.sleep(max(0, began_s + step * 0.05 - time.monotonic()))
            launch(8 * MS)
            synchronize()
        return worked_s(machine)

    began_s = time.monotonic() + 0.2
    return sum(result() for result in [forked(work, began_s), forked(work, began_s)])


def billed_s(host, name, **labels):
    return host.metric("container_gpu_seconds_total", container=name, **labels) or 0


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
@pytest.mark.parametrize(
    "program", [streams_that_overlap, streams_that_do_not, an_eager_program, processes_that_slice_each_other]
)
def test_a_bill_follows_the_work(admit, host, program, neighbour):
    """0.99 to 1.09 were measured. By the clock, or with streams and processes added up, it is 2 to 8."""
    if neighbour == "idle":
        admit("--memory 1Gi --gpu 0 --time-share 0.3").first.call(open_context)
    elif neighbour == "busy":
        host.tenant("--memory 1Gi --gpu 0 --time-share 0.3", *WORKLOAD, "--kernel-us=1000").hear()
    name = f"{program.__name__}-{neighbour}".replace("_", "-")
    work_s = admit(f"--memory 2Gi --gpu 0 --time-share 0.6 --name {name}").run(program)
    wait_until("it is billed", lambda: billed_s(host, name))
    print(f"billed {billed_s(host, name) / work_s:.2f} of its work")
    assert billed_s(host, name) == pytest.approx(work_s, rel=0.15)


def work_on_one_card_of_two(machine):
    open_context(1)
    open_context(0)
    spin(MS, 300)
    return worked_s(machine)


@pytest.mark.parametrize("limit", [1, 0.9], ids=["alone", "in turns"])
def test_each_gpu_is_billed_for_what_ran_on_it(admit, host, limit):
    name = f"lopsided{round(10 * limit)}"
    work_s = admit(f"--memory 1Gi --gpu 0,1 --time-limit {limit} --name {name}").run(work_on_one_card_of_two)
    wait_until("it is billed", lambda: billed_s(host, name))
    bills_s = [billed_s(host, name, gpu=uuid) for uuid in host.machine.uuids[:2]]
    assert bills_s == pytest.approx([work_s, 0], abs=0.03)


def part_while_breaking_its_link(machine):
    open_context()
    began_s, send = time.monotonic(), ctypes.CDLL(None).send
    while time.monotonic() - began_s < 3:
        spin(MS, 20)
        synchronize()
        for fd in range(3, 256):
            send(fd, b"nonsense", 8, int(socket.MSG_NOSIGNAL))  # fails on all but a socket
    return machine.snapshot().process(os.getpid()).busy_ns / 1e9 / (time.monotonic() - began_s)


def test_a_tenant_that_keeps_breaking_its_link_gains_nothing(admit, host):
    """0.19 was measured. One that runs freely until it connects again takes 0.45."""
    host.tenant("--memory 1Gi --gpu 0 --time-share 0.8", *WORKLOAD, "--kernel-us=1000").hear()
    part = admit("--memory 1Gi --gpu 0 --time-share 0.2 --name breaker").run(part_while_breaking_its_link)
    print(f"it took {part:.2f}")
    assert 0.1 < part < 0.25
    dropped = partial(host.metric, "container_dropped_connections_total", container="breaker")
    wait_until("its connections are counted", lambda: dropped() > 10, timeout_s=10)


def part_while_refused(machine):
    open_context()
    spin(MS)  # it waits a second to be served
    synchronize()
    began_s = time.monotonic()
    spin(MS, 300)
    synchronize()
    return 0.3 / (time.monotonic() - began_s)


def test_a_process_that_the_arbiter_keeps_refusing_keeps_to_its_share(admit):
    """0.20 was measured. With no arbiter at all it takes the whole of an idle GPU."""
    tenant = admit("--memory 1Gi --gpu 0 --time-share 0.2")
    (path := tenant.folder / "arbiter.sock").unlink()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, chdir(path.parent):
        listener.bind(path.name)  # the whole path is too long for an address
        listener.listen()

        def refuse():
            with suppress(OSError):
                while True:
                    listener.accept()[0].close()

        threading.Thread(target=refuse, daemon=True).start()
        part = tenant.run(part_while_refused)
        listener.shutdown(socket.SHUT_RDWR)
    print(f"it took {part:.2f}")
    assert 0.1 < part < 0.25
