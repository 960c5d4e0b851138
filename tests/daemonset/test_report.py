"""`fairslice report`, on a day of bills in a real Prometheus."""

import csv
import io
import json
import time
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from fairslice.cli import main
from fairslice.core.units import GIB
from hack.harness.prometheus import Prometheus, promtool

HOUR_S, STEP_S = 3600, 60
END_S = int(time.time()) // HOUR_S * HOUR_S - 4 * HOUR_S
START_S = END_S - 8 * HOUR_S
ODD = "=cmd|<script>;@x"
H100, T4 = "NVIDIA H100 80GB HBM3", "Tesla T4"
# By namespace, pool, model and workload: the GPUs reserved, used and borrowed, for the four hours in the
# middle.
BILLS = {
    ("vision", "research", H100, "Job/train"): (2, 1.5, 1),
    ("vision", "research", T4, "Deployment/web"): (0.5, 0.05, 0),
    ("speech", "research", T4, "Job/eager"): (0.25, 1, 0),
    ("odd", ODD, "Other", "Pod/p"): (1, 0, 1),
}
# Its quota, share and peak, the part of the time in which it has work, and its refusals.
CONTAINERS = {"Job/train": (80, 1, 70, 0.75, 0), "Deployment/web": (8, 0.5, 1.7, 0.05, 0)}


def series():
    def counter(rate, restarts=False):
        for at_s in range(START_S, END_S + 1, STEP_S):
            worked_s = min(max(at_s - START_S - 2 * HOUR_S, 0), 4 * HOUR_S)
            yield at_s, rate * (worked_s - HOUR_S * (restarts and worked_s > HOUR_S))

    for (namespace, pool, model, workload), gpus in BILLS.items():
        labels = {"namespace": namespace, "pool": pool, "model": model, "workload": workload}
        for item, rate in zip(("reserved", "used", "borrowed"), gpus, strict=True):
            yield f"pool_{item}_gpu_seconds_total", labels, counter(rate, restarts=model == H100)
    labels = {"namespace": "vision", "pool": "research", "model": T4, "workload": "Deployment/web"}
    for item, rate in ("borrowed_memory_byte", 3 * GIB), ("suspended", 0.5), ("wake", 0.001):
        yield f"pool_{item}_seconds_total", labels, counter(rate)
    for workload, (quota_gib, share, peak_gib, demand, refusals) in CONTAINERS.items():
        labels = {"namespace": "vision", "pod": workload[-3:], "container": "main", "gpu": "GPU-0"}
        levels = {
            "memory_limit_bytes": quota_gib * GIB,
            "time_share_ratio": share,
            "memory_peak_bytes": peak_gib * GIB,
        }
        for name, value in (levels | {"memory_refusals_total": refusals}).items():
            yield f"container_{name}", labels, [(START_S + HOUR_S, value)]
        yield "container_workload_info", labels | {"workload": workload}, [(START_S + HOUR_S, 1)]
        yield "container_gpu_seconds_total", labels, counter(demand)
        yield "container_wait_seconds_total", labels, counter(0)


@pytest.fixture(scope="module")
def report(_prometheus_is_installed, tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("prometheus"), []
    for name, labels, samples in series():
        text = ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items())
        lines += [f"fairslice_{name}{{{text}}} {value} {at_s}" for at_s, value in samples]
    (folder / "past").write_text("\n".join([*lines, "# EOF\n"]))
    assert promtool("tsdb", "create-blocks-from", "openmetrics", folder / "past", folder / "data") == ""
    (folder / "prices.csv").write_text("Our prices\n\nModel;Price\nH100;3\nh100 80gb;4,5\nT4;0,5\n")
    period = [datetime.fromtimestamp(each, UTC).isoformat() for each in (START_S, END_S)]

    with Prometheus(folder, {}, []) as prometheus:
        prometheus.wait_for("vector(1)")
        usual = [
            f"--prometheus={prometheus.address}",
            f"--from={period[0]}",
            f"--to={period[1]}",
            f"--prices={folder / 'prices.csv'}",
        ]
        yield lambda *words: CliRunner().invoke(main, ["report", *usual, *words])


def figures(line):
    return [line[f"{item}_gpu_hours"] for item in ("reserved", "used", "borrowed", "wasted")] + [line["cost"]]


def test_hours_and_costs_are_those_worked_out_by_hand(report):
    found = json.loads(report("-o", "json").stdout)
    assert [(line["pool"], line["model"]) for line in found["lines"]] == [
        ("research", H100),
        ("research", T4),
        (ODD, "Other"),
    ]
    assert figures(found["lines"][0]) == pytest.approx([8, 6, 4, 2, 36])
    assert figures(found["lines"][1]) == pytest.approx([3, 4.2, 0, 1.8, 1.5])
    assert figures(found["total"]) == pytest.approx([15, 10.2, 8, 7.8, 37.5])
    assert found["notes"] == ["The costs leave out Other: add a price for each, or one named default."]
    assert max(each["reserved_gpus"] for each in found["timeline"]) == pytest.approx(3.75)


def test_memory_loans_have_their_own_table(report):
    line = json.loads(report("-o", "json").stdout)["lines"][1]
    loans = [line[key] for key in ("borrowed_memory_gib_hours", "suspended_hours", "wake_hours")]
    assert loans == pytest.approx([12, 2, 0.004])
    assert all("hours suspended" in report(*words).stdout.lower() for words in ([], ["-o", "html"]))
    assert "Memory loans" not in report("--match", f"pool={ODD}").stdout


@pytest.mark.parametrize("by", ["pool", "namespace", "workload"])
def test_every_grouping_adds_up_to_the_same(report, by):
    rows = list(csv.DictReader(io.StringIO(report("--by", by, "-o", "csv").stdout)))
    sums = [
        sum(float(row[column] or 0) for row in rows)
        for column in ("reserved_gpu_hours", "wasted_gpu_hours", "cost")
    ]
    assert sums == pytest.approx([15, 7.8, 37.5])


def test_periods_that_follow_each_other_add_up_exactly(report):
    cut = datetime.fromtimestamp(START_S + 2 * HOUR_S + 100, UTC).isoformat()
    halves = [
        json.loads(report(f"--{end}={cut}", f"--match=model={T4}", "-o", "json").stdout)
        for end in ("to", "from")
    ]
    assert [each["total"]["reserved_gpu_hours"] for each in halves] == pytest.approx(
        [0.75 / 60, 3 - 0.75 / 60]
    )


def test_only_a_request_that_is_much_too_large_is_worth_lowering(report):
    (saving,) = json.loads(report("-o", "json").stdout)["savings"]
    assert (saving["workload"], saving["suggested_memory_bytes"], saving["suggested_time_share"]) == (
        "Deployment/web",
        2 * GIB,
        0.1,
    )
    assert (saving["gpu_hours"], saving["cost"]) == pytest.approx((1.5, 0.75))
    assert "8Gi to 2Gi" in report().stdout


def test_names_stay_text_in_a_spreadsheet_and_on_the_page(report):
    assert "\"'=cmd|<script>;'@x\"" in report("-o", "csv").stdout
    page = report("-o", "html").stdout
    assert page.count("<svg") == 2 and "&lt;script&gt;" in page and "<script" not in page


def test_a_match_narrows_it_and_an_empty_period_says_so(report):
    assert json.loads(report("--match", f"pool={ODD}", "-o", "json").stdout)["total"][
        "reserved_gpu_hours"
    ] == pytest.approx(4)
    assert "has no bills for this period" in report("--from=2h", "--to=now").stdout
    assert "has no bills from before" in report("--from=3d").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--from=30", "like 30d"),
        ("--from=1s --to=1d", "before --to"),
        ("--from=999999999w", "like 30d"),
        ("--match=vision", "a label and its value"),
        ("--prometheus=ftp://x", "not an address"),
        ("--prometheus=user:secret@127.0.0.1:1", "at http://127.0.0.1:1 does not answer"),
        ("--prometheus=user:secret\N{SNOWMAN}@127.0.0.1:1", "must be in Latin-1"),
        ("--prices=/nonexistent", "cannot read"),
    ],
)
def test_a_mistake_is_named(report, words, cause):
    result = report(*words.split())
    assert (result.exit_code, cause in result.output, "secret" in result.output) == (2, True, False)
