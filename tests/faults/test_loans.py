"""The invariants of loans, with real processes. The simulated GPU's ledger is the judge."""

import os
import signal
import sys

import pytest

from fairslice.core.units import GIB, MIB
from hack.cluster.waiting import wait_until
from tests.arbiter.rig import ask
from tests.faults import elastic
from tests.faults.conftest import _clear, _rig
from tests.faults.elastic import (
    borrower,
    consenting,
    displace,
    end_pod,
    is_asleep,
    memory_of,
    notebook,
    start_lending,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _lending():
    with _rig() as rig:
        yield start_lending(rig)


@pytest.fixture
def node(_lending):
    yield _lending
    _clear(_lending)
    _lending.see_offer(63)
    assert _lending.machine.snapshot().failed_restores == 0


def test_a_borrower_sleeps_for_a_guarantee_and_wakes_whole_at_its_next_call(node):
    program = borrower(node)
    held_bytes = node.machine.snapshot().process(program.pid).memory_bytes
    wait_until(
        "the loan shows", lambda: node.metric("container_memory_borrowed_bytes") == held_bytes - 3 * GIB
    )
    node.see_offer(63)
    assert ask(program, "[gpu.memory(), gpu.take(2048)]") == [[0, held_bytes], False]
    ask(program, "gpu.free(gpu.blocks.popitem()[0])")

    owner = displace(node)
    assert is_asleep(node, program)
    node.see_event("GPUSuspended", about="borrower")
    node.see_metric("container_memory_suspended_bytes", held_bytes)
    sizes = (
        "[n := ctypes.c_size_t(1), gpu.call('cuMemGetInfo_v2', ctypes.byref(n), None), n.value, "
        "gpu.call('cuDeviceTotalMem_v2', ctypes.byref(n), 0), n.value][2::2]"
    )
    assert ask(program, sizes) == [0, held_bytes]
    node.see_samples()
    assert is_asleep(node, program)

    program.tell("gpu.intact()")
    wait_until("it waits", lambda: memory_of(node, "borrower").get("wokenBy") == "cuMemcpyDtoH_v2")
    end_pod(node, "owner", owner)
    assert program.hear() is True
    wait_until("the wake is counted", lambda: node.metric("container_wake_seconds_total"))
    assert node.metric("container_suspensions_total") == 1
    for bill in ("borrowed_memory_byte", "suspended", "wake"):
        wait_until("it is billed", lambda bill=bill: node.metric(f"pool_{bill}_seconds_total"))
    assert not [
        each
        for each in node.api.objects("events")
        if each["reason"] in ("GPUMemoryOverQuota", "GPUProcessNotEnforced")
    ]


def test_the_tutorials_notebook_finds_its_data_whole_after_a_sleep(node):
    consenting(node, "a")
    program = node.start("a", sys.executable, "docs/examples/notebook.py", "--gib=10", "--rest=0.2")
    assert program.stdout.readline() == "Loaded 10 GiB\n"
    end_pod(node, "owner", displace(node))
    slowest = next(line for line in program.stdout if "0.0 s" not in line)
    assert slowest.endswith("the data is whole\n")


def test_size_queries_show_the_guarantee_unless_the_limit_is_asked_for(node):
    consenting(node, "a")
    consenting(node, "b", gpu_memory_shown="limit")
    assert [ask(notebook(node, name), "gpu.memory()[1]") for name in "ab"] == [3 * GIB, 12 * GIB]


def test_a_container_with_no_limit_keeps_the_plain_interposer_and_borrows_nothing(node):
    node.pod("a", 12)
    program = notebook(node, "a")
    assert ask(program, "[gpu.take(4096), 'elastic' in open('/proc/self/maps').read()]") == [False, False]
    node.annotate_pod("a", "gpu-memory-limit", "12Gi")
    node.see_event("GPULoansUnavailable", "began before it had a limit", about="a")
    assert ask(program, "gpu.take(4096)") is False


def test_the_processes_and_threads_of_two_busy_borrowers_take_turns(node):
    programs = [borrower(node, "a", 5), notebook(node, "a")]
    assert ask(programs[1], "gpu.take(5120)") is True
    programs.append(borrower(node, "b"))
    threads = (
        "[__import__('threading').Thread(target=lambda: [gpu.call('cuCtxSetCurrent', gpu.context), "
        "gpu.work(999, 1)], daemon=True).start() for _ in range(3)]"
    )
    for program in programs:
        program.tell(f"[{threads}, gpu.work(999, 2)]")
    wait_until(
        "both have slept twice",
        lambda: min(node.metric("container_suspensions_total", pod=p) for p in "ab") >= 2,
    )
    done = [node.machine.snapshot().process(each.pid).kernels_done for each in programs]
    wait_until(
        "all go on",
        lambda: all(
            node.machine.snapshot().process(p.pid).kernels_done > n
            for p, n in zip(programs, done, strict=True)
        ),
    )
    assert not node.events("GPURecallFailed", "a") + node.events("GPURecallFailed", "b")


def test_borrowers_that_are_suspended_while_they_fill_go_on_filling_as_soon_as_they_wake(node):
    for name in "abc":
        consenting(node, name)
    programs = [notebook(node, name) for name in "abc"]
    for program in programs:
        program.tell("gpu.take(9 * 1024, 256) and gpu.intact()")
    assert [program.hear() for program in programs] == [True] * 3


def test_an_allocation_in_a_capture_does_not_hold_up_the_recall_that_waits_for_it(node):
    program = borrower(node)
    ask(program, "[s := gpu.new_stream(), gpu.call('cuStreamBeginCapture_v2', s, 2)][1]")
    node.pod("owner", 36)
    wait_until("it is recalled", lambda: memory_of(node, "borrower").get("state") == "suspending")
    ends = "gpu.call('cuStreamEndCapture', s, ctypes.byref(ctypes.c_void_p()))"
    assert ask(program, f"[gpu.allocate(1024 * MIB), {ends}][0]") is None
    wait_until("it sleeps", lambda: is_asleep(node, program))
    assert not node.events("GPURecallFailed", "borrower")


def test_a_sleepers_exit_handlers_do_not_wait_for_a_wake(node):
    program = borrower(node)
    ask(program, "(c := ctypes.CDLL(None))['__cxa_atexit'](c.cuCtxSynchronize, None, None)")
    displace(node)
    program.tell("sys.exit(0)")
    assert program.wait(elastic.ELASTIC["wakeSeconds"] / 2) == 0


def test_after_a_gpu_stops_lending_a_borrower_with_a_new_process_still_sleeps(make_rig):
    rig = start_lending(make_rig())
    program = borrower(rig, size_gib=11)
    ask(program, "gpu.free(gpu.blocks.popitem()[0])")
    rig.stop_agent()
    start_lending(rig, gpus=[])
    wait_until("it is lent no more", lambda: memory_of(rig, "borrower").get("loanProblem"))
    sibling = notebook(rig, "borrower")
    displace(rig)
    assert is_asleep(rig, program) and is_asleep(rig, sibling)


def test_a_capture_ends_before_the_borrower_sleeps(node):
    program = borrower(node)
    ask(program, "[s := gpu.new_stream(), gpu.call('cuStreamBeginCapture_v2', s, 0)][1]")
    node.pod("owner", 36)
    wait_until("it is recalled", lambda: memory_of(node, "borrower").get("state") == "suspending")
    node.see_samples()
    assert not is_asleep(node, program)
    assert (
        ask(
            program,
            "[gpu.launch(1000, s), gpu.call('cuStreamEndCapture', s, ctypes.byref(ctypes.c_void_p()))]",
        )
        == [None] * 2
    )
    wait_until("it sleeps", lambda: is_asleep(node, program))


POOLED = "gpu.call('cuMemAllocAsync', ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(8192 * MIB), None)"
GRAPH = (
    "[s := gpu.new_stream(), g := ctypes.c_void_p(), e := ctypes.c_void_p(), "
    "gpu.call('cuStreamBeginCapture_v2', s, 0), gpu.call('cuMemAllocAsync', "
    "ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(8192 * MIB), s), gpu.call('cuStreamEndCapture', s, "
    "ctypes.byref(g)), gpu.call('cuGraphInstantiateWithFlags', ctypes.byref(e), g, ctypes.c_uint64(0)), "
    "gpu.call('cuGraphLaunch', e, s)][-1]"
)


@pytest.mark.parametrize("allocation", [POOLED, GRAPH], ids=["pool", "graph"])
def test_pools_and_graphs_borrow_too(node, allocation):
    program = borrower(node, size_gib=0)
    assert ask(program, allocation) is None
    assert node.machine.snapshot().process(program.pid).memory_bytes > 8 * GIB
    displace(node)
    assert is_asleep(node, program)


def test_memory_that_cannot_be_saved_bars_a_loan_and_is_refused_during_one(node):
    managed = "gpu.call('cuMemAllocManaged', ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(MIB), 1)"
    exported = (
        "gpu.call('cuIpcGetMemHandle', ctypes.create_string_buffer(64), ctypes.c_uint64([*gpu.blocks][0]))"
    )
    program = borrower(node, size_gib=6)
    assert [ask(program, each) for each in (managed, exported)] == [elastic.NOT_SUPPORTED] * 2
    ask(program, "gpu.drop()")
    assert [ask(program, each) for each in (managed, "gpu.take(4096)")] == [None, False]
    node.see_event("GPULoansUnavailable", "managed, IPC", about="borrower")


@pytest.mark.parametrize("how", ["exit", "kill"])
def test_a_sleeper_ends_without_a_wake_and_its_container_starts_again(node, how):
    program = borrower(node)
    displace(node)
    program.tell("sys.exit(0)") if how == "exit" else program.kill()
    assert program.wait(30) == (0 if how == "exit" else -signal.SIGKILL)
    assert ask(notebook(node, "borrower"), "gpu.take(2048)") is True


def test_a_resize_takes_a_loan_back_and_can_end_the_need_for_one(node):
    program = borrower(node)
    node.pod("owner", 8)
    owner = notebook(node, "owner")
    node.annotate_pod("owner", "gpu-memory-resize", "9Gi")
    wait_until("it has grown", lambda: ask(owner, "gpu.memory()[1]") == 9 * GIB)
    assert (ask(owner, "gpu.take(8192)"), is_asleep(node, program)) == (True, True)
    end_pod(node, "owner", owner)
    node.annotate_pod("borrower", "gpu-memory-resize", "11Gi")
    assert ask(program, "gpu.intact()") is True
    node.see_metric("container_memory_limit_bytes", 11 * GIB, pod="borrower")
    node.see_metric("container_memory_borrowed_bytes", 0)


@pytest.mark.parametrize("victim", ["agent", "arbiter"])
def test_nothing_is_lost_when_a_part_is_killed_at_each_stage_of_a_swap(node, victim):
    def kill_at(call, is_reached):
        wait_until(f"it is at {call}", is_reached)
        if victim == "agent":
            node.kill_agent()
        else:
            restarts = node.metric("agent_arbiter_restarts_total")
            os.kill(node.arbiter_pid(), signal.SIGKILL)
            node.see_metric("agent_arbiter_restarts_total", restarts + 1)

    def resume(call):
        node.machine.fail_checkpoints(0, call, None)
        if victim == "agent":
            node.start_agent()
        wait_until("it is back", lambda: node.get("/readyz"))

    def state():
        return memory_of(node, "a").get("state")

    first, calls = borrower(node, "a"), ("lock", "checkpoint", "restore", "unlock")
    consenting(node, "b")
    second = notebook(node, "b")
    for call in calls:
        node.machine.fail_checkpoints(0, call, "hang")
    second.tell("gpu.take(10240)")
    stages = [
        ("lock", lambda: state() == "suspending"),
        ("checkpoint", lambda: state() == "suspending"),
        ("checkpoint", lambda: state() == "suspended"),
    ]
    for call, is_reached in stages:
        kill_at(call, is_reached)
        resume(call)
    assert second.hear() is True
    first.tell("gpu.intact()")
    for call in calls[2:]:
        kill_at(call, lambda: state() == "waking")
        resume(call)
    assert [first.hear(), ask(second, "gpu.intact()")] == [True, True]
    assert not node.events("GPURecallFailed", "a") + node.events("GPURecallFailed", "b")


@pytest.mark.parametrize("lost", [["record.json"], ["record.json", "limits"]], ids=["record", "limits"])
def test_a_sleeper_whose_files_are_damaged_does_not_wake_into_a_full_gpu(node, lost):
    program = borrower(node)
    owner = displace(node)
    node.kill_agent()
    for name in lost:
        (node.folders["borrower"] / name).write_text("{")
    program.tell("gpu.intact()")
    node.start_agent()
    wait_until("it is known to sleep", lambda: memory_of(node, "borrower").get("state") == "suspended")
    assert is_asleep(node, program)
    end_pod(node, "owner", owner)
    assert program.hear() is True


def test_at_their_bounds_calls_fail_and_nobody_is_killed(make_rig):
    rig = start_lending(make_rig(), recallSeconds=3, wakeSeconds=1)
    program = borrower(rig)
    owner = displace(rig)
    assert ask(program, "gpu.work(0)") == elastic.OUT_OF_MEMORY
    end_pod(rig, "owner", owner)
    wait_until("it wakes", lambda: ask(program, "gpu.intact()") is True)

    rig.kill_agent()
    assert ask(program, "[gpu.work(0) > 0, gpu.take(1024), gpu.intact()]") == [True, False, True]


def test_a_stopped_borrower_is_contained_and_evicted_only_if_the_node_says_so(make_rig):
    rig = start_lending(make_rig(), {"recallSeconds": 1}, recallSeconds=3)
    program = borrower(rig)
    elastic.stop(program)
    rig.pod("owner", 36)
    owner = notebook(rig, "owner")
    assert ask(owner, "gpu.take(8192)") is False
    rig.see_event("GPURecallFailed", about="borrower")
    rig.see_event("GPUEviction", about="borrower")
    rig.see_offer(12 + 36)
    program.send_signal(signal.SIGCONT)
    assert ask(program, "[gpu.take(512), gpu.intact()]") == [False, True]


def test_a_refused_checkpoint_is_unlocked_and_one_failed_wake_stops_the_gpus_loans(make_rig):
    rig = start_lending(make_rig())
    refused = borrower(rig, "refused")
    rig.machine.fail_checkpoints(0, "checkpoint", "fail")
    rig.pod("owner", 36)
    rig.see_event("GPURecallFailed", about="refused")
    assert ask(refused, "gpu.intact()") is True
    rig.machine.fail_checkpoints(0, "checkpoint", None)
    end_pod(rig, "refused", refused)
    rig.delete_pod("owner")
    rig.see_metric("agent_tenants", 0)
    rig.see_offer(63)

    program = borrower(rig)
    end_pod(rig, "owner", displace(rig))
    rig.machine.fail_checkpoints(0, "restore", "fail")
    assert [ask(program, "gpu.work(0)") for _ in range(2)] == [elastic.UNAVAILABLE] * 2
    rig.see_event("GPUWakeFailed", "restart it", about="borrower")
    rig.see_event("GPULoansUnavailable", "failed to wake")
    rig.machine.fail_checkpoints(0, "restore", None)
    end_pod(rig, "borrower", program)
    rig.stop_agent()
    rig.start_agent()
    consenting(rig, "later")
    assert ask(notebook(rig, "later"), "gpu.take(4096)") is False

    rig.annotate_node("cordon", "0")
    rig.see_metric("gpu_healthy", 0)
    rig.see_samples(1)
    rig.annotate_node("cordon", "")
    rig.see_metric("gpu_healthy", 1)
    borrower(rig, "last", 6)


@pytest.mark.parametrize(
    ("call", "fault", "words"),
    [("restore", "corrupt", "came back changed"), ("lock", "crash", "its process ended")],
)
def test_a_gpu_that_fails_the_self_test_suspends_nobody(make_rig, call, fault, words):
    rig = make_rig()
    rig.machine.fail_checkpoints(0, call, fault)
    consenting(start_lending(rig), "a")
    assert ask(notebook(rig, "a"), "[gpu.take(2048), gpu.take(2048), gpu.intact()]") == [True, False, True]
    rig.see_event("GPULoansUnavailable", words)
    rig.see_offer(63)


def test_a_process_whose_rehearsal_is_refused_keeps_its_guarantee(node):
    borrower(node, "first", 4)
    consenting(node, "a")
    node.machine.fail_checkpoints(0, "lock", "fail")
    program = notebook(node, "a")
    node.machine.fail_checkpoints(0, "lock", None)
    assert ask(program, "[gpu.take(2048), gpu.take(2048)]") == [True, False]
    node.see_event("GPULoansUnavailable", "could not be suspended when it began", about="a")


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts files in place of the cgroup's")
def test_a_cgroup_with_no_room_for_the_copy_gets_no_loan_but_its_cached_files_do_not_count(node, tmp_path):
    sizes = {
        "memory.max": 8 * GIB,
        "memory.current": 7 * GIB,
        "memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {4 * GIB}\n",
    }
    for name, text in sizes.items():
        (tmp_path / name).write_text(str(text))
    consenting(node, "a")
    mounted = f'mount --bind {tmp_path} /sys/fs/cgroup && exec "$@"'
    program = node.start("a", "unshare", "--mount", "sh", "-c", mounted, "-", *elastic.NOTEBOOK)
    assert ask(program, "[gpu.take(5120), gpu.take(1024)]") == [True, False]
    assert node.machine.snapshot().process(program.pid).memory_bytes < 6 * GIB - 64 * MIB
    node.see_event("GPULoansUnavailable", "its memory limit", about="a")
