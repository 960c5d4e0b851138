"""The doctor's verdicts on figures that only a misbehaving card would give."""

import shutil
import subprocess

import pytest

from fairslice.core.units import GIB, MIB
from fairslice.doctor.gpu import capture, hardware, lookups, memory, pytorch, sharing
from fairslice.doctor.gpu.harness import QUOTA_BYTES
from fairslice.sim.workload import SPIN_PTX


@pytest.mark.parametrize(
    ("pointers", "hooked", "told"),
    [
        ([2, 3], True, "unsteady: new"),
        ([1, 1], True, "indistinct: old, new"),
        ([2, 2], False, "unhooked: new"),
    ],
)
def test_pointers_that_would_confuse_the_interposer_fail(pointers, hooked, told):
    finding = lookups.judge({"old": [1, 1], "new": pointers}, {"new": {"hooked": hooked}})
    assert (finding.verdict, finding.summary) == ("fail", f"Pointers are {told}.")


def test_a_way_that_is_charged_wrongly_is_named():
    mib = {"context": (500, 520), "pool": (0, 200), "array": (200, 200)}
    readings = {way: {"charged_bytes": c * MIB, "held_bytes": h * MIB} for way, (c, h) in mib.items()}
    finding = memory.judge(readings)
    assert (finding.verdict, finding.summary) == ("fail", "A tenant is charged 200Mi too little for pool.")


def test_a_call_that_spoils_a_capture_from_one_thread_is_named():
    finding = capture.judge({"query": {"own": "safe"}, "trim": {"own": "safe", "other": "error 901"}})
    assert (finding.verdict, finding.summary) == ("fail", "These are not safe during a capture: trim.")


@pytest.mark.parametrize(("busy_visited", "verdict"), [(0.96, "pass"), (0.6, "fail")])
def test_a_gpu_that_sits_out_an_idle_visitors_slice_fails(busy_visited, verdict):
    assert hardware.judge_hand_over(0.99, busy_visited, visits_per_s=200).verdict == verdict


@pytest.mark.parametrize(("sampled", "verdict"), [(0.45, "pass"), (0.95, "fail"), (0.1, "fail")])
def test_sampling_must_find_the_true_density(sampled, verdict):
    assert hardware.judge_density({"run": {"true": 0.4, "sampled": sampled}}).verdict == verdict


@pytest.mark.parametrize(
    ("received", "verdict"),
    [([0.14, 0.28, 0.56], "pass"), ([0.33, 0.33, 0.33], "fail"), ([0.1, 0.2, 0.4], "fail")],
    ids=["fair", "equal", "wasteful"],
)
def test_shares_must_be_in_proportion_and_keep_the_gpu_busy(received, verdict):
    assert sharing.judge_shares([0.1, 0.2, 0.4], received).verdict == verdict


@pytest.mark.parametrize(
    "fault",
    [
        {"total_bytes": 16 * GIB},
        {"held_bytes": 2 * QUOTA_BYTES},
        {"held_bytes": GIB},
        {"eager_loss": float("nan")},
        {"graph_loss": 2.0},
    ],
)
def test_training_must_learn_and_stop_at_the_quota(fault):
    sizes = {"total_bytes": QUOTA_BYTES, "held_bytes": QUOTA_BYTES - 20 * MIB}
    sound = sizes | {"first_loss": 2.3, "eager_loss": 2.0, "graph_loss": 1.5}
    assert pytorch.judge_training("default", sound).verdict == "pass"
    assert pytorch.judge_training("default", sound | fault).verdict == "fail"


@pytest.mark.parametrize(
    ("limited_rate", "held_bytes", "verdict"), [(26, GIB, "pass"), (99, GIB, "fail"), (26, 2 * GIB, "fail")]
)
def test_a_library_that_launches_or_allocates_unseen_fails(limited_rate, held_bytes, verdict):
    free = {"calls_per_s": {"cuBLAS": 100}, "charged_bytes": GIB, "held_bytes": held_bytes}
    assert pytorch.judge_libraries(free, {"calls_per_s": {"cuBLAS": limited_rate}}).verdict == verdict


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas comes with NVIDIA's CUDA toolkit")
def test_nvidias_assembler_accepts_the_spin_kernel(tmp_path):
    (tmp_path / "spin.ptx").write_bytes(SPIN_PTX)
    subprocess.run(["ptxas", "--warning-as-error", "--gpu-name=sm_80", "spin.ptx"], cwd=tmp_path, check=True)
