import json

import pytest
from click.testing import CliRunner

from fairslice.cli import main
from fairslice.sim.sharing.figures import POLICIES


def simulate(*words):
    return CliRunner().invoke(main, ["simulate", "sharing", *map(str, words)])


def compared(*words):
    return [result["policies"] for result in json.loads(simulate(*words, "-o", "json").stdout)["results"]]


def test_it_prints_a_table_and_draws_the_trade_off(tmp_path):
    result = simulate("training", "large", "--seconds=0.5", "--plot", tmp_path / "policies.png")
    assert result.stdout.count("on the model, not on a card") == result.stdout.count("\nhybrid ") == 2
    assert (tmp_path / "policies.png").read_bytes().startswith(b"\x89PNG")


def test_the_figures_of_a_mix_that_can_be_worked_out_by_hand(tmp_path):
    mix = tmp_path / "mix.yaml"
    mix.write_text(
        "version: 1\nseconds: 1\ntenants: [{name: a, timeShare: 0.75}, {name: b, timeShare: 0.25}]"
    )
    (policies,) = compared(mix)
    assert tuple(policies) == POLICIES
    sliced = {"training_time": 2, "utilisation": 1, "throughput": 1, "fairness": 0.8, "guarantee": 2 / 3}
    assert policies["time-slicing"].pop("p95_ms") is None
    assert policies["time-slicing"] == pytest.approx(sliced, rel=0.02)
    assert policies["turns"]["training_time"] == pytest.approx((4 / 3 + 4) / 2, rel=0.03)
    assert policies["exclusive"]["throughput"] == pytest.approx(1, rel=0.01)


def test_a_trace_replaces_the_arrivals_of_the_server(tmp_path):
    (tmp_path / "trace.csv").write_text("TIMESTAMP\n0\n0.001\n0.002\n")
    (policies,) = compared("training", "--seconds=0.2", "--trace", tmp_path / "trace.csv")
    assert policies["exclusive"]["p95_ms"] == pytest.approx(13, abs=0.1)


@pytest.mark.parametrize(
    ("tenant", "flags", "cause"),
    [
        ("gpus: [0, 1]", [], "compared on one GPU"),
        ("requests: {workMs: 5}", [], "has no arrivals"),
        ("processes: 2", ["--real-time"], "several processes"),
    ],
)
def test_a_mix_that_cannot_be_compared_is_refused(tmp_path, tenant, flags, cause):
    (tmp_path / "mix.yaml").write_text(f"version: 1\ntenants: [{{name: a, timeShare: 1, {tenant}}}]")
    result = simulate(tmp_path / "mix.yaml", *flags)
    assert (result.exit_code, cause in result.output) == (2, True)


def test_an_unknown_mix_is_answered_with_the_known_ones():
    assert "training, small, large" in simulate("trainning").output


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["training", "small", "large", "shifting", "uneven"])
def test_the_hybrid_keeps_every_guarantee_and_matches_any_half_that_does(mix):
    (policies,) = compared(mix, "--seconds=6")
    halves = [policies[half]["throughput"] for half in ("turns", "mps") if policies[half]["guarantee"] > 0.98]
    assert policies["hybrid"]["guarantee"] > 0.98
    assert policies["hybrid"]["throughput"] > 0.97 * max(halves)


@pytest.mark.slow
@pytest.mark.in_full
def test_every_policy_runs_on_the_simulated_gpu(tmp_path, monkeypatch):
    """How closely it follows the model is a benchmark. These bounds hold however slow the machine is."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")  # the user's choice among real GPUs does not apply
    mix = tmp_path / "mix.yaml"
    mix.write_text("version: 1\nseconds: 1\ntenants: [{name: a, timeShare: 0.1, timeLimit: 0.1}]")
    _, real = compared(mix, "--real-time")
    assert tuple(real) == POLICIES
    assert all(0 < real[policy]["throughput"] < 1.01 for policy in POLICIES)
    assert all(real[policy]["throughput"] < 0.3 for policy in ("turns", "mps", "hybrid"))
