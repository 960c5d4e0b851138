"""Real processes that break the protocol or its limits. Each harms only its own tenant."""

import fcntl
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from random import Random

import pytest

from fairslice.arbiter import wire
from fairslice.arbiter.session import ASSURED_CONNECTIONS, MAX_CONNECTIONS
from fairslice.core.arbitration.cpu_budget import BURST_NS, PART_OF_A_CORE
from fairslice.core.arbitration.protocol import Gate
from fairslice.core.units import GIB, MIB, MS, SECOND
from fairslice.node.state import store
from hack.cluster.waiting import wait_until
from hack.harness.nonsense import HELLO, MESSAGE, ORDER, VERSION
from hack.harness.rogue import BUSY, SOUND_HELLO, WANTS, crowd, greet, report, scribble_on_ledger
from hack.harness.standalone import WORKLOAD
from tests.arbiter.rig import QUOTA_BYTES, ask
from tests.native.simgpu.client import CONTEXT_BYTES


@pytest.fixture
def neighbour(rig):
    """An honest and busy tenant beside the one called "bad". It must outlive the test, and still advance."""
    rig.admit("bad")
    program = rig.busy(rig.admit("good"))
    rig.see_advance(program, kernels=1)
    yield program
    rig.see_advance(program)
    assert rig.usage("good").dropped_connections == 0


def await_order(sock, gate):
    while True:
        _, kind, state, serial, _, _ = MESSAGE.unpack(sock.recv(wire.MESSAGE_BYTES))
        if kind == ORDER and state & 0xFF == gate:
            return serial


def is_hung_up(sock):
    with suppress(ConnectionResetError):
        while sock.recv(wire.MESSAGE_BYTES):
            pass
    return True


def protocol(sock):
    """Yields after each step of a turn."""
    yield "connected"
    greet(sock)
    yield "greeted"
    sock.send(report(WANTS))
    yield "asking"
    await_order(sock, Gate.TURN)
    yield "holding"
    sock.send(report(BUSY, await_order(sock, Gate.CLOSED), remaining_ns=3600 * SECOND))
    yield "draining"


@pytest.mark.slow
def test_the_turn_is_taken_back_from_a_process_that_falls_silent_or_dies_at_any_step(rig, neighbour):
    files = rig.open_files()
    for step in ("connected", "greeted", "asking", "holding", "draining"):
        for dies in (False, True):
            with rig.dial("bad") as sock:
                assert step in protocol(sock)
                if dies:
                    sock.close()
                rig.see_advance(neighbour, kernels=200)
    wait_until("its descriptors are closed", lambda: rig.open_files() <= files)


@pytest.mark.slow
def test_a_real_process_that_is_stopped_at_random_moments_holds_nobody_up_and_goes_on(rig, neighbour):
    victim, chance = rig.busy("bad"), Random(1)
    for _ in range(6):
        time.sleep(chance.uniform(0, 0.03))
        victim.send_signal(signal.SIGSTOP)
        rig.see_advance(neighbour)
        victim.send_signal(signal.SIGCONT)
    rig.see_advance(victim)


def test_each_kind_of_bad_message_ends_its_connection_and_the_log_says_so_once(rig, neighbour):
    future = MESSAGE.pack(VERSION + 1, HELLO, 0, 0, 0, 0)
    bad = [report(WANTS)[:-1], report(WANTS) + bytes(100_000), future, MESSAGE.pack(VERSION, 99, 0, 0, 0, 0)]
    for message in bad:
        with rig.dial("bad") as first, rig.dial("bad") as later:
            greet(first, message)
            greet(later).send(message)
            assert is_hung_up(first) and is_hung_up(later)
    assert rig.usage("bad").dropped_connections == 2 * len(bad)
    (line,) = rig.log_path.read_text().splitlines()
    assert "tenant bad: dropped a process that sent a message of 23 bytes" in line


def test_a_status_page_that_could_block_a_read_is_refused(rig, neighbour):
    reader, writer = os.pipe()
    with rig.dial("bad") as sock, os.fdopen(reader), os.fdopen(writer, "w"):
        socket.send_fds(sock, [SOUND_HELLO], [reader])
        assert is_hung_up(sock)


@pytest.mark.slow
def test_a_flood_from_many_connections_takes_only_its_part_of_the_arbiters_time(rig):
    with ExitStack() as stack:
        socks = crowd(stack, rig.store.folder(rig.admit("bad")), 50)
        for sock in socks:
            sock.setblocking(False)
        began_ns, cpu_ns = time.monotonic_ns(), rig.cpu_ns()
        while rig.cpu_ns() - cpu_ns < 10 * BURST_NS:
            for sock in socks * 20:
                with suppress(BlockingIOError):
                    sock.send(report(0))
            time.sleep(0.005)
        # The loop's own rounds are nobody's.
        assert rig.cpu_ns() - cpu_ns < 1.8 * PART_OF_A_CORE * (time.monotonic_ns() - began_ns)
        rig.see_advance(rig.busy(rig.admit("good")))


@pytest.mark.slow
def test_connections_beyond_the_limit_are_refused_and_thousands_leave_nothing_behind(rig, neighbour):
    files = rig.open_files()
    with ExitStack() as stack:
        socks = crowd(stack, rig.store.folder("bad"), 3000)
        assert all(map(is_hung_up, socks[MAX_CONNECTIONS:]))
        for sock in socks[:MAX_CONNECTIONS]:
            sock.send(report(WANTS))
        rig.see_advance(neighbour, kernels=300)
        assert rig.usage("bad").dropped_connections == 3000 - MAX_CONNECTIONS
        assert f"tenant bad: refused a connection, as it has {MAX_CONNECTIONS}" in rig.log_path.read_text()
        rig.ask("drop", name="bad")
        assert rig.open_files() < files


def test_tenants_that_hoard_connections_leave_descriptors_for_a_newcomer(rig):
    rig.ask("usage")  # it has raised its own limit by now
    rig.limit_files(300)
    with ExitStack() as stack:
        for name in ("bad", "worse"):
            assert is_hung_up(crowd(stack, rig.store.folder(rig.admit(name)), 300)[-1])
        assert rig.usage("worse").dropped_connections == 300 - ASSURED_CONNECTIONS
        rig.see_advance(rig.busy(rig.admit("good")))
        assert rig.usage("good").entitled_ns > 0 == rig.usage("good").dropped_connections


def test_a_damaged_ledger_refuses_only_its_own_tenant_and_ends_with_its_processes(rig, neighbour):
    victim, bystander = rig.puppet("bad"), rig.puppet("good")
    scribble_on_ledger(victim.pid, Random(1))
    assert ask(victim, f"gpu.allocate({GIB})") is None
    assert ask(victim, "gpu.launch(1000) or gpu.synchronize() or gpu.memory()") == [0, QUOTA_BYTES]
    assert ask(bystander, f"gpu.fill({2 * MIB})") == QUOTA_BYTES - 2 * CONTEXT_BYTES
    victim.end()
    assert ask(rig.puppet("bad"), f"gpu.fill({2 * MIB})") == QUOTA_BYTES - CONTEXT_BYTES


def test_a_process_stopped_while_it_joins_the_ledger_keeps_no_sibling_from_memory_or_turns(rig, neighbour):
    sibling = rig.puppet("bad")
    with (rig.store.folder("bad") / store.LOCKS).open() as roster:
        fcntl.flock(roster, fcntl.LOCK_EX)
        newcomer = rig.start("bad", *WORKLOAD, "--kernel-us=1000")
        assert ask(sibling, f"gpu.allocate({GIB})")
        assert ask(sibling, f"gpu.allocate({GIB})") is None
        ask(sibling, "gpu.launch(1000) or gpu.synchronize()")
    assert newcomer.hear()["ready"]


def test_a_socket_that_was_deleted_or_could_not_be_made_is_there_after_the_next_collection(rig):
    path = rig.store.folder(rig.admit("tenant")) / wire.SOCKET_NAME
    path.unlink()
    rig.ask("usage")
    rig.dial("tenant").close()

    rig.ask("drop", name="tenant")
    path.unlink()
    path.mkdir()
    rig.admit("tenant")
    assert "tenant tenant: it gets no turns" in rig.log_path.read_text()
    path.rmdir()
    rig.ask("usage")
    with greet(rig.dial("tenant")) as sock:
        await_order(sock, Gate.FREE)


def test_a_process_that_missed_nvmls_last_figure_does_not_stay_charged_for_the_one_before(rig):
    program = rig.puppet(rig.admit("tenant"))

    def observe(used_bytes):
        rig.ask("observed", gpu=rig.machine.uuids[0], bytes_by_pid={program.pid: used_bytes})

    def is_charged(used_bytes):
        return ask(program, "gpu.memory()[0]") == QUOTA_BYTES - used_bytes

    wait_until("it is charged", lambda: observe(GIB) or is_charged(GIB))
    program.send_signal(signal.SIGSTOP)
    os.waitpid(program.pid, os.WUNTRACED)
    rig.ask("drop", name="tenant")
    rig.admit("tenant")
    observe(CONTEXT_BYTES)
    program.send_signal(signal.SIGCONT)
    wait_until("it is refunded", lambda: is_charged(CONTEXT_BYTES))


@pytest.mark.slow
def test_figures_of_nvml_that_arrive_together_do_not_charge_for_memory_that_was_freed_meanwhile(rig):
    program = rig.puppet(rig.admit("tenant"))
    ask(program, f"gpu.free(gpu.allocate({GIB}))")
    program.send_signal(signal.SIGSTOP)
    os.waitpid(program.pid, os.WUNTRACED)
    for used_bytes in (GIB, GIB + 2 * MIB):
        rig.ask("observed", gpu=rig.machine.uuids[0], bytes_by_pid={program.pid: CONTEXT_BYTES + used_bytes})
    program.send_signal(signal.SIGCONT)
    assert wait_until("it has heard both", lambda: rig.usage("tenant").unseen_bytes) == 2 * MIB
    wait_until("the last is believed, as none follows", lambda: rig.usage("tenant").unseen_bytes > GIB)


@pytest.mark.slow
def test_a_pool_that_grows_in_a_call_that_has_not_returned_is_not_taken_for_unseen_memory(rig):
    program = rig.puppet(rig.admit("tenant"))
    ask(program, "[ctypes := __import__('ctypes'), block := ctypes.c_uint64()] and 0")
    take = f"gpu.library.cuMemAllocAsync(ctypes.byref(block), ctypes.c_size_t({512 * MIB}), None)"
    ask(program, f"[{take}, gpu.library.cuMemFreeAsync(block, None)]")  # the pool now has room to spare
    rig.machine.set_allocation_delay(2)
    program.tell(take)
    time.sleep(0.5)
    held_bytes = CONTEXT_BYTES + GIB + 2 * MIB  # as if the driver had not used that room
    rig.ask("observed", gpu=rig.machine.uuids[0], bytes_by_pid={program.pid: held_bytes})
    assert wait_until("it has heard", lambda: rig.usage("tenant").unseen_bytes) == 2 * MIB
    assert program.hear() == 0


SHORT_PROCESSES = f"""
import ctypes, os
from fairslice.sim.workload import Gpu, say
for _ in range(8):
    if (pid := os.fork()) == 0:
        gpu = Gpu()
        gpu.launch({50 * MS})
        gpu.synchronize()
        ctypes.CDLL(None).exit(0)
    os.waitpid(pid, 0)
say()
"""


@pytest.mark.slow
@pytest.mark.parametrize("arbiter", ["present", "gone"])
def test_a_series_of_short_processes_keeps_to_its_time_limit(rig, arbiter):
    rig.admit("series", limit=0.2)
    if arbiter == "gone":
        rig.arbiter.kill()
        rig.arbiter.wait()
    before = rig.machine.snapshot()
    rig.start("series", sys.executable, "-c", SHORT_PROCESSES).hear()
    after = rig.machine.snapshot()
    assert after.busy_ns == 8 * 50 * MS
    assert after.busy_ns / (after.now_ns - before.now_ns) < 0.27  # with an arbiter, the last is still owed


def test_time_used_before_the_arbiter_began_is_counted_once(rig):
    rig.admit("early")
    rig.ask("drop", name="early")
    program = rig.puppet("early")
    ask(program, f"gpu.launch({500 * MS}) or gpu.synchronize() or gpu.launch(0)")
    files = rig.open_files()
    rig.admit("early")
    wait_until("it has connected", lambda: rig.open_files() == files + 4)
    assert rig.usage("early").gpu_ns == pytest.approx(500 * MS, rel=0.05)
    counted_ns = rig.usage("early").gpu_ns
    rig.ask("drop", name="early")
    rig.admit("early")
    wait_until("it has connected", lambda: rig.open_files() == files + 4)
    assert rig.usage("early").gpu_ns < counted_ns + 400 * MS
