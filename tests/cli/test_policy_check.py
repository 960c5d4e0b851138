"""`fairslice policy check`, on files as people save them."""

import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from fairslice.cli import main
from fairslice.files import pool_files
from tests.core.pools.objects import NOW, pool

EXAMPLE = Path(__file__).parents[2] / "docs/examples/pools.yaml"
TEXT = EXAMPLE.read_text()
OBJECTS = list(yaml.safe_load_all(TEXT))
STORED = [
    each
    | {
        "metadata": each["metadata"]
        | {"creationTimestamp": "2026-01-02T03:04:05Z", "annotations": {"a": "🙂"}},
        "status": {"inUse": 3},
    }
    for each in OBJECTS
]


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *options):
        text = yaml.dump_all(content, sort_keys=False) if isinstance(content, list) else content
        Path("f.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return CliRunner().invoke(main, ["policy", "check", "f.yaml", *options], catch_exceptions=False)

    return run


SAVED = {
    "crlf and a mark": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "powershell": TEXT.encode("utf-16"),
    "joined by cat": TEXT.replace("---\n", "---\n\ufeff"),
    "empty documents": "---\n# nothing\n---\n" + TEXT + "---\n---\n",
    "quoted numbers": TEXT.replace(": 70", ': "70"').replace(": 3\n", ": '3'\n"),
    "trailing tabs": TEXT.replace(": 70", ": 70\t# cap"),
    "merged keys": TEXT.replace("  maximum: 70", "  <<: {maximum: 70, weight: 9}"),
    "kubectl get -o yaml": yaml.dump({"apiVersion": "v1", "kind": "List", "items": STORED}),
    "json with tabs": json.dumps({"kind": "PoolList", "items": STORED}, indent="\t"),
    "json array": json.dumps(OBJECTS),
    "jq": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
    "beside other kinds": TEXT + "---\n{apiVersion: v1, kind: Namespace, metadata: {name: vision}}\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_means_the_same_however_it_was_saved(check, way):
    result = check(SAVED[way])
    assert (result.exit_code, result.stdout) == (0, "4 pools, no mistakes\n")
    assert pool_files.load(Path("f.yaml")).limits(100, NOW) == pool_files.load(EXAMPLE).limits(100, NOW)


def test_every_mistake_is_given_with_file_line_field_and_cause(check):
    text = TEXT.replace(": 70", ": 20").replace("weight: 3", "parent: serving").replace("hours:", "huors:")
    result = check(text.replace("\n", "\r\n"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert [line.rpartition(": ")[0] for line in result.stderr.splitlines()] == [
        "Error: f.yaml:9: spec.maximum: 20 is below the guarantee, 30",
        "Error: f.yaml:16: spec.parent: makes a cycle of parents, product -> serving -> product",
        "Error: f.yaml:23: spec.parent: makes a cycle of parents, serving -> product -> serving",
        "Error: f.yaml:36: spec.schedules[0].huors",
    ]


def test_json_output_has_the_same_facts_and_lines_count_inside_a_list(check):
    text = json.dumps({"kind": "List", "items": [pool("a"), pool("b", wieght=1)]}, indent=2)
    result = check(text, "-o", "json")
    line = next(n for n, each in enumerate(text.splitlines(), 1) if "wieght" in each)
    cause = "unknown key; did you mean 'weight'?"
    errors = [{"file": "f.yaml", "line": line, "field": "spec.wieght", "cause": cause}]
    report = {"version": 1, "valid": False, "pools": ["a"], "errors": errors, "warnings": []}
    assert json.loads(result.stdout) == report
    assert result.exit_code == 2


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
BROKEN = {
    "f.yaml:23: spec.parent: there is no pool prodcut; did you mean 'product'?": TEXT.replace(
        "parent: product", "parent: prodcut"
    ),
    "f.yaml:21: metadata.name: another pool is also called research": TEXT.replace(": serving", ": research"),
    "f.yaml:10: not valid YAML or JSON: 'apiVersion' is given twice": TEXT.replace("---\n", ""),
    "f.yaml:2: kind: 'Pools' is not known": TEXT.replace("kind: Pool", "kind: Pools"),
    "f.yaml:9: maximum: unknown key": TEXT.replace("  maximum", "maximum"),
    "metadata.spec: does not belong under metadata": TEXT.replace("spec:\n  weight", "  spec:\n    weight"),
    "spec.guarantee: '1:30' is not a number": TEXT.replace(": 30\n", ": 1:30\n"),
    "use plain spaces": TEXT.replace("  name", "\tname"),
    "render it first": TEXT.replace("70", "{{ .Values.most }}"),
    "f.yaml:2: this is not UTF-8 text": b"\n# caf\xe9\n",
    "f.yaml:1: this is not plain text": b"PK\x03\x04",
    "f.yaml: is empty": "---\n",
    "f.yaml: holds no Pool": "{apiVersion: v1, kind: Pod}",
    "f.yaml:1: 'name,gpus' is not a Pool": "name,gpus\n",
    "is not valid": "a: !!int x",
    "more than 500,000 values": LAUGHS,
    "it holds more than": "&a [*a]",
    "nests more than 100 deep": "- " * 200,
    "larger than 8 MiB": " " * (9 << 20),
}


@pytest.mark.parametrize("said", BROKEN)
def test_a_broken_file_gets_status_2_and_its_cause(check, said):
    result = check(BROKEN[said])
    assert result.exit_code == 2
    assert said in result.stderr


def test_several_files_make_one_policy(check):
    Path("child.json").write_text(json.dumps(pool("child", parent="research")))
    assert check(TEXT, "child.json").stdout == "5 pools, no mistakes\n"
    assert "absent: cannot be read" in check(TEXT, "absent").stderr


def test_a_cluster_with_no_pool_is_in_order(check):
    assert check("{apiVersion: v1, kind: List, items: []}").stdout == "0 pools, no mistakes\n"


def test_guarantees_that_clash_in_only_one_hour_of_the_week_get_a_warning(check):
    sunday = [{"days": ["Sun"], "hours": "3-4", "timeZone": "UTC", "guarantee": "60%"}]
    result = check([pool("a", guarantee="50%"), pool("b", schedules=sunday)])
    assert result.exit_code == 0
    assert "add up to 110%" in result.stderr and "on Sunday at 03:" in result.stderr


def test_numbers_of_gpus_are_held_against_a_capacity_only_if_one_is_given(check):
    assert check([pool("a", guarantee=500), pool("default", maximum=0)]).stderr == ""
    assert "add up to 500 GPUs, and there are 8" in check([pool("a", guarantee=500)], "--gpus=8").stderr


def test_a_quota_that_counts_nothing_is_warned_of_with_the_key_that_works(check):
    hard = {"requests.fairslice.io/gpu-memory": "8Gi", "pods": 3}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard}}
    (warning,) = json.loads(check([pool("default", maximum=1), quota], "-o", "json").output)["warnings"]
    assert "write requests.fairslice.io/slices: 32" in str(warning)


@pytest.mark.parametrize(
    ("more", "warned"),
    [
        ([], True),
        ([pool("default")], True),
        ([pool("default", maximum=0)], False),
        ([pool("default", parent="a")], False),
    ],
)
def test_a_default_pool_with_no_maximum_is_warned_of(check, more, warned):
    result = check([pool("a", maximum=4), *more])
    assert (result.exit_code, "may take every GPU" in result.output) == (0, warned)
