import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from fairslice.cli import main

EXAMPLE = Path(__file__).parents[2] / "docs/examples/scenario.yaml"


def simulate(*words):
    return CliRunner().invoke(main, ["simulate", "gpu", *map(str, words)])


def test_the_example_gives_a_table_and_a_picture(tmp_path):
    result = simulate(EXAMPLE, "--seconds=1", "--plot", tmp_path / "timeline.png")
    assert "a model, not a GPU" in result.output
    assert result.output.count("trainer") == 2  # in the table and in the timeline
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_a_promise_is_a_share_of_the_speed_alone(tmp_path):
    tenants = "[{name: a, timeShare: 0.5, kernelUs: 100, gapUs: 400}, {name: b, timeShare: 0.2, streams: 2}]"
    (tmp_path / "s.yaml").write_text(f"version: 1\ntenants: {tenants}")
    report = json.loads(simulate(tmp_path / "s.yaml", "--seconds=1", "-o", "json").output)
    assert [each["promise"] for each in report["tenants"]] == pytest.approx([0.125, 0.2], abs=0.005)


def test_what_is_due_follows_the_pools_of_a_scenario(tmp_path):
    tenants = "[{name: a, timeShare: 0, pool: x}, {name: b, timeShare: 0}, {name: c, timeShare: 0}]"
    (tmp_path / "s.yaml").write_text(f"version: 1\npools: [{{name: x, weight: 3}}]\ntenants: {tenants}")
    report = json.loads(simulate(tmp_path / "s.yaml", "--seconds=1", "-o", "json").output)
    assert [each["due"] for each in report["tenants"]] == pytest.approx([0.75, 0.125, 0.125], abs=0.001)
    assert report["tenants"][0]["fairslice"]["received"] == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    "times",
    [
        ["2023-11-16 23:59:59.7500000", "2023-11-17 00:00:00.2500000", "2023-11-17 00:00:00.2520000"],
        ["2023-11-17T01:00:00.252+01:00", "2023/11/16 23:59:59.75", "2023-11-17 0:00:00.25 UTC"],
        ["10", "10.5", "10.502"],
    ],
)
def test_a_trace_gives_the_arrivals_of_requests(tmp_path, times):
    (tmp_path / "trace.csv").write_text(
        "TIMESTAMP,ContextTokens\n" + "".join(f"{time},1\n" for time in times)
    )
    server = json.loads(simulate("--trace", tmp_path / "trace.csv", "-o", "json").output)["tenants"][0]
    assert server["alone"]["requests"] == 3
    assert server["alone"]["p99_ms"] == pytest.approx(8, abs=0.1)  # the last queues for 3 ms
    assert server["fairslice"]["p99_ms"] < server["bare"]["p99_ms"] / 2


@pytest.mark.parametrize(
    "time", ["01/02/2024 10:00:00", "15:46.7", "2023-11-16 18:15", "2023-13-01 00:00:00", ""]
)
def test_a_time_that_is_ambiguous_or_cut_short_is_refused(tmp_path, time):
    (tmp_path / "trace.csv").write_text(f"TIMESTAMP,n\n{time},1\n")
    result = simulate("--trace", tmp_path / "trace.csv")
    assert (result.exit_code, "line 2: TIMESTAMP" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("tenants", "cause"),
    [
        ("[{name: a, timeShare: 0.6}, {name: b, timeShare: 0.6}]", "add up to 1.2"),
        ("[{name: a, timeShare: 0.1, kernelMs: 5}]", "did you mean 'kernelUs'"),
        ("[{name: a}]", "timeShare is missing"),
        ("[{name: a, timeShare: 0.1, requests: {}}]", "has no arrivals"),
        ("[{name: a, timeShare: 0.1, pool: b}]", "there is no pool 'b'"),
    ],
)
def test_a_mistake_in_a_scenario_is_named(tmp_path, tenants, cause):
    (tmp_path / "scenario.yaml").write_text(f"version: 1\ntenants: {tenants}")
    result = simulate(tmp_path / "scenario.yaml")
    assert (result.exit_code, cause in result.output) == (2, True)
