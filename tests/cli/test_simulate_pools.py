"""`fairslice simulate pools`"""

import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from fairslice.cli import main

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
A_AND_B = {"a": {"guarantee": 3, "maximum": 7}, "b": {"guarantee": 5, "weight": 3}}
HEADER = "creation_time,deletion_time,num_gpu,gpu_milli"


@pytest.fixture
def simulate(tmp_path):
    def run(*words, pools=A_AND_B, trace=None, **scenario):
        objects = [
            {"apiVersion": "fairslice.io/v1alpha1", "kind": "Pool", "metadata": {"name": name}}
            | {"spec": {"namespaces": [name], **spec}}
            for name, spec in pools.items()
        ]
        (tmp_path / "pools.yaml").write_text(yaml.safe_dump_all(objects))
        if scenario:
            (tmp_path / "scenario.yaml").write_text(yaml.safe_dump({"version": 1, **scenario}))
            words += (tmp_path / "scenario.yaml",)
        if trace:
            (tmp_path / "trace.csv").write_text(trace)
            words += ("--trace", tmp_path / "trace.csv")
        words += ("--policy", tmp_path / "pools.yaml", "-o", "json")
        return CliRunner().invoke(main, ["simulate", "pools", *map(str, words)])

    return run


def report_of(result):
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    return report | {pool["name"]: pool for pool in report["pools"]}


@pytest.mark.slow
def test_the_example_gives_a_table_and_a_picture(tmp_path):
    words = [EXAMPLES / "workloads.yaml", "--policy", EXAMPLES / "pools.yaml", "--hours=1"]
    result = CliRunner().invoke(
        main, ["simulate", "pools", *map(str, words), "--plot", f"{tmp_path}/run.png"]
    )
    assert "a model, not a cluster" in result.output
    assert ["research", "30.0", "70.0", "70.0", "70.0", "70.0"] in map(str.split, result.output.splitlines())
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_pools_that_submit_without_end_get_their_fair_shares(simulate):
    workloads = [{"pool": pool, "gpus": 0.5, "minutes": 120} for pool in "ab"]
    report = report_of(simulate("--nodes=5x2", hours=4, workloads=workloads))
    assert (report["a"]["in_use_gpus"], report["b"]["in_use_gpus"]) == (3.5, 6.5)
    assert (report["fairness"], report["allocated_percent"], report["a"]["evictions"]) == (1, 100, 0)


def test_a_pool_that_got_there_first_shows_as_unfair(simulate):
    workloads = [{"pool": "b", "count": 10, "minutes": 600}, {"pool": "a", "count": 10, "fromHour": 0.1}]
    report = report_of(simulate(nodes=1, gpusPerNode=10, hours=1, workloads=workloads))
    assert (report["fairness"], report["a"]["jobs_waiting_at_end"], report["a"]["p95_wait_seconds"]) == (
        0.5,
        10,
        None,
    )


@pytest.mark.parametrize(
    ("saving", "lost_hours", "finished"), [({}, 2, 0), ({"checkpointMinutes": 45}, 0.5, 1)]
)
def test_an_evicted_gang_loses_its_unsaved_work_and_runs_again(simulate, saving, lost_hours, finished):
    workloads = [
        {"pool": "default", "count": 1, "pods": 2, "minutes": 120, "spread": 0, **saving},
        {"pool": "a", "count": 1, "priority": 100, "fromHour": 1, "minutes": 30, "spread": 0},
    ]
    report = report_of(simulate("--nodes=1x2", hours=3, workloads=workloads))
    assert (
        report["default"].items()
        >= {"evictions": 1, "lost_gpu_hours": lost_hours, "jobs_finished": finished}.items()
    )
    assert report["a"]["median_wait_seconds"] == 30


def test_a_schedule_takes_effect_at_its_hour(simulate):
    pools = {"a": {"schedules": [{"hours": "9-10", "timeZone": "Asia/Kolkata", "guarantee": "50%"}]}}
    workloads = [{"pool": "a", "priority": 100, "count": 2}]
    report = report_of(
        simulate("--nodes=1x4", pools=pools, hours=8, start="2026-01-05T00:07:00Z", workloads=workloads)
    )
    assert (report["a"]["guarantee_gpus"], report["a"]["median_wait_seconds"]) == (2 / 8, (3 * 60 + 23) * 60)


def test_with_a_half_life_the_pool_that_keeps_its_gpus_busier_borrows_less(simulate):
    workloads = [{"pool": "a", "busy": 1}, {"pool": "b", "busy": 0.1}]
    scenario = {"pools": {"a": {}, "b": {}}, "hours": 6, "workloads": workloads}
    assert report_of(simulate("--nodes=1x8", **scenario))["a"]["in_use_gpus"] == 4
    measured = report_of(simulate("--nodes=1x8", **scenario, settings={"usageHalfLifeSeconds": 3600}))
    assert 2 < measured["a"]["in_use_gpus"] < 3.7


def test_a_trace_is_played_by_its_times_pools_and_priorities(simulate):
    trace = f"{HEADER},pool,priority\n1000,4600,2,1000,,\n1600,2200,1,500,A,100\n1000,9000,0,0,b,\n"
    report = report_of(simulate("--nodes=1x2", trace=trace))
    assert (report["default"]["evictions"], report["a"]["jobs_finished"], report["a"]["peak_gpus"]) == (
        1,
        1,
        0.5,
    )
    assert report["b"]["jobs_started"] == 0


def test_a_trace_without_pools_is_dealt_out_and_says_so(simulate):
    result = simulate(
        "--nodes=1x8", trace=f"{HEADER},qos\n0,600,4,1000,LS\n0,600,4,1000,LS\n0,600,4,1000,BE\n"
    )
    assert "go in turn to a, b" in result.stderr
    report = report_of(result)
    assert (
        report["a"]["jobs_waiting_at_end"],
        report["a"]["jobs_finished"],
        report["b"]["jobs_finished"],
    ) == (1, 1, 1)


@pytest.mark.parametrize(
    ("words", "given", "message"),
    [
        (["--nodes=1x1"], {}, "there are no jobs"),
        ([], {"workloads": [{"pool": "a"}]}, "there are no nodes"),
        (["--nodes=25"], {"workloads": [{"pool": "a"}]}, "like 25x4"),
        (["--nodes=0x4"], {"workloads": [{"pool": "a"}]}, "give 1 to"),
        (["--nodes=1x1", "--hours=nan"], {"workloads": [{"pool": "a"}]}, "must be a number"),
        ([], {"nodes": 1, "workloads": [{"pool": "defualt"}]}, "scenario.yaml: workloads.0.pool"),
        ([], {"nodes": True, "workloads": [{"pool": "a"}]}, "write a number"),
        ([], {"nodes": "1", "workloads": [{"pool": "a", "gpus": 1.5}]}, "or a whole number"),
        ([], {"nodes": 1, "workloads": [{"pool": "a", "count": 1, "perHour": 1}]}, "keep one"),
        ([], {"nodes": 1, "workloads": [{"pool": "a", "count": 1000, "pods": 1000}]}, "more than 200,000"),
        ([], {"nodes": 1, "pools": {"a": {"guarantee": 2, "maximum": 1}}}, "pools.yaml:"),
        (["--nodes=1x1"], {"trace": f"{HEADER},pool\n0,1,1,500,c\n"}, "line 2: pool is 'c'"),
        (["--nodes=1x1"], {"trace": f"{HEADER}\n9,1,1,500\n"}, "line 2: deletion_time is '1'"),
        (["--nodes=1x1"], {"trace": f"{HEADER}\n0,90000000,1,500\n"}, "spans over a year"),
    ],
)
def test_a_mistake_ends_with_status_2_and_its_cause(simulate, words, given, message):
    result = simulate(*words, **given)
    assert (result.exit_code, message in result.stderr) == (2, True), result.output
