"""`fairslice simulate placement`, as a user runs it."""

import json
import sys

import pytest
from click.testing import CliRunner

from fairslice.cli import main
from tests.core.placement.builders import write_trace

NODES = "sn,cpu_milli,memory_mib,gpu,model\n"
PODS = "cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"


@pytest.fixture
def simulate(tmp_path):
    nodes, pods = write_trace(tmp_path)
    words = ["simulate", "placement", "--nodes", nodes, "--pods", pods]
    return lambda *more, **options: CliRunner().invoke(main, list(map(str, [*words, *more])), **options)


def test_json_maps_percent_arrived_to_percent_allocated_and_the_text_agrees(simulate):
    result = simulate("-o", "json")
    allocated = json.loads(result.stdout)["allocated_percent"]
    assert list(allocated) == [str(percent) for percent in range(131)]
    assert 80 < allocated["100"] <= allocated["130"] <= 100
    assert result.stderr == ""
    assert f"{allocated['100']:.2f}%" in simulate().stdout


def test_churn_reports_a_steady_allocation_near_its_load(simulate):
    report = json.loads(simulate("--load", 50, "--arrivals", 400, "-o", "json").stdout)
    assert report["arrivals"] == 400
    assert 45 < report["churn"]["allocated_percent"] <= 50


def test_a_churn_too_short_to_settle_is_pointed_out(simulate):
    assert "raise --arrivals" in simulate("--arrivals", 10).stderr


def test_a_terminal_gets_a_progress_bar_beside_clean_json(simulate):
    result = simulate("-o", "json", env={"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm"})
    assert "Placing" in result.stderr
    assert json.loads(result.stdout)["policy"] == "pack"


def test_a_plot_is_drawn(simulate, tmp_path):
    assert simulate("--plot", tmp_path / "run.png").exit_code == 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "cure"), [("run.doc", "end the name with .png"), ("no/run.png", "create it")]
)
def test_a_plot_that_cannot_be_written_is_refused_before_the_run(simulate, tmp_path, name, cure):
    result = simulate("--plot", tmp_path / name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cure in result.stderr


def test_a_plot_without_matplotlib_names_the_extra(simulate, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "its `plot` extra" in simulate("--plot", tmp_path / "run.png").stderr


def test_models_match_in_any_case_and_one_that_no_node_has_is_pointed_out(simulate, tmp_path):
    (tmp_path / "pods.csv").write_text(PODS + "1,1,1,1000,small | H100\n")
    result = simulate("-o", "json")
    assert result.stderr.endswith("no node has: 'H100'\n")
    assert json.loads(result.stdout)["allocated_percent"]["130"] == 20


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("nodes.csv", NODES + "a,1,1,1,T4\na,1,1,1,T4\n", "line 3: sn is 'a': give each node a name"),
        ("nodes.csv", NODES + "a,1,1,65,T4\n", "line 2: gpu is '65': write a whole number from 0 to 64"),
        ("nodes.csv", NODES + "a,1,1,0,\n", "give at least one node a GPU"),
        ("nodes.csv", PODS + "1,1,1,1,\n", "no column is named sn or gpu"),
        (
            "pods.csv",
            PODS + "1,1,1,0.5,\n",
            "line 2: gpu_milli is '0.5': write a whole number from 1 to 1000",
        ),
        ("pods.csv", PODS + "1,1,0,500,\n", "line 2: gpu_milli is '500': write 0, or set num_gpu"),
        ("pods.csv", PODS + "1,1,0,0,\n", "give at least one pod a GPU"),
        ("pods.csv", None, "No such file"),
    ],
)
def test_a_mistake_ends_with_status_2_and_names_file_cause_and_cure(
    simulate, tmp_path, name, content, message
):
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_text(content)
    result = simulate()
    assert result.exit_code == 2
    assert name in result.stderr
    assert message in result.stderr
