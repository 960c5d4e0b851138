"""`fairslice convert`"""

import json
import math
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from fairslice.cli import main
from fairslice.core.pools.model import PoolLimits
from fairslice.core.requests.request import container_values
from fairslice.files import pool_files
from tests.core.pools.objects import NOW


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(objects, *options):
        Path("f.yaml").write_text(yaml.dump_all(objects, sort_keys=False))
        return CliRunner().invoke(main, ["convert", "f.yaml", *options], catch_exceptions=False)

    return run


def checked(result):
    assert result.exit_code == 0, result.stderr
    Path("pools.yaml").write_text(result.stdout)
    return pool_files.load(Path("pools.yaml"))


def fields_warned_of(result):
    return [line.split(": ")[2] for line in result.stderr.splitlines()]


def algorithm(gpu=None, **kai):
    return {"name": "algo", "cpu": 0.5, "mem": "2Gi", "gpu": gpu, "kaiObject": {"queue": "gpu-queue", **kai}}


def test_hkubes_example_is_one_shared_gpu_with_512_mib_and_half_the_time(convert):
    result = convert([algorithm(gpu=1, memory="512Mi", fraction=0.5)])
    limits = {"fairslice.io/gpu-memory": "512Mi"}
    assert result.stderr == ""
    assert yaml.safe_load(result.stdout) == {
        "metadata": {
            "labels": {"algorithm-name": "algo", "fairslice.io/pool": "gpu-queue"},
            "annotations": {"fairslice.io/time-share": "0.5"},
        },
        "spec": {"containers": [{"name": "algorunner", "resources": {"limits": limits}}]},
    }


@pytest.mark.parametrize(
    ("written", "settings"),
    [
        (algorithm(gpu=1, fraction="0.25"), {"fraction": "0.25"}),
        (algorithm(gpu=0.3), {"fraction": "0.3"}),
        (algorithm(gpu=2), {"fraction": "1", "gpus": "2"}),
    ],
)
def test_a_fraction_goes_to_algorunner_and_not_to_the_first_container(convert, written, settings):
    (pod,) = json.loads(convert([[written]], "-o", "json").stdout)["items"]
    annotations, names = pod["metadata"]["annotations"], ["worker", "algorunner"]
    assert container_values(annotations, "algorunner", names, is_first=False).items() >= settings.items()
    assert "fraction" not in container_values(annotations, "worker", names)


@pytest.mark.parametrize("gpu", [2, 0.5, 1.5, "two"])
@pytest.mark.parametrize(
    "rest", [{"image": "i"}, {"code": {"path": "."}}, {"kaiObject": {"queue": "q", "memory": "3Gi"}}]
)
def test_both_shapes_of_an_algorithm_give_the_same_result_and_the_same_errors(convert, gpu, rest):
    stored = convert([{"name": "algo", "gpu": gpu, **rest}])
    for_hkubectl = convert([{"name": "algo", "resources": {"gpu": gpu}, **rest}])
    assert (stored.exit_code == 0) == (gpu in (2, 0.5))
    assert for_hkubectl.stdout == stored.stdout
    assert for_hkubectl.stderr == stored.stderr.replace(":2: gpu", ":3: resources.gpu")


def queue(name, gpu, **spec):
    resources = {"gpu": dict(zip(("quota", "overQuotaWeight", "limit"), gpu, strict=False))}
    spec = spec | {"resources": resources | spec.get("resources", {})}
    return {"apiVersion": "scheduling.run.ai/v2", "kind": "Queue", "metadata": {"name": name}, "spec": spec}


def test_kai_queues_become_pools_that_pass_the_check_and_only_leaves_take_work(convert):
    unlimited = {"cpu": {"quota": -1, "limit": -1, "overQuotaWeight": 1}}
    queues = [
        queue("a", (0.5, 2, 8), parentQueue="dept", priority=100, resources=unlimited),
        queue("1e3", ("4", 1, -1), parentQueue="dept", displayName="B: #1"),
        queue("dept", (-1, 1, -1), parentQueue=""),
    ]
    result = convert([{"apiVersion": "v1", "kind": "List", "items": queues}], "-n", "ml")
    made = checked(result)
    assert result.stderr == ""
    assert "name: '1e3'" in result.stdout  # or kubectl would read 1000
    assert {name: made.limits(16, NOW)[name] for name in made.pools} == {
        "dept": PoolLimits(None, 4.5, 1, math.inf),
        "a": PoolLimits("dept", 0.5, 2, 8),
        "1e3": PoolLimits("dept", 4, 1, math.inf),
    }
    assert [name for name, pool in made.pools.items() if "ml" in pool.namespaces] == ["1e3", "a"]


@pytest.mark.parametrize(
    ("written", "field", "terms"),
    [
        (queue("q", (-1, 1, -1)), "spec.resources.gpu.quota", PoolLimits(None, 16)),
        (queue("q", (-1, 1, 3)), "spec.resources.gpu.quota", PoolLimits(None, 3, 1, 3)),
        (queue("q", (5, 1, 3)), "spec.resources.gpu.quota", PoolLimits(None, 3, 1, 3)),
        (queue("q", (5, 1)), "spec.resources.gpu.limit", PoolLimits(None, 5, 1, 5)),
        (queue("q", (0, 0, -1)), "spec.resources.gpu.overQuotaWeight", PoolLimits(weight=0.001)),
        (queue("q", (0, 1, -1), priority=0), "spec.priority", PoolLimits()),
        (queue("q", (0, 1, -1), reclaimMinRuntime="5m"), "spec.reclaimMinRuntime", PoolLimits()),
        (queue("q", (0, 1, -1), resources={"cpu": {"limit": 500}}), "spec.resources.cpu", PoolLimits()),
        (queue("q", (0, 1, -1), parentQueue="elsewhere"), "spec.parentQueue", PoolLimits()),
        (queue("q", (0, 1, -1), newFeature=True), "spec.newFeature", PoolLimits()),
    ],
)
def test_what_a_pool_cannot_say_is_said_on_stderr(convert, written, field, terms):
    result = convert([written], "-n", "ml")
    assert fields_warned_of(result) == [field]
    assert checked(result).limits(16, NOW)["q"] == terms


OSMO = {
    "Train_A": {"backend": "b", "resources": {"gpu": {"guarantee": 30, "weight": 1, "maximum": 70}}},
    "sim": {"backend": "b", "resources": {"gpu": {"guarantee": 50, "weight": 3}}, "platforms": {"h100": {}}},
}


@pytest.mark.parametrize(
    "written",
    [
        [{"pools": OSMO}],
        [OSMO],
        [{"name": name, **pool} for name, pool in OSMO.items()],
        [{"services": {"configs": {"pools": OSMO}}}],
        [{"configuration": {"pools": OSMO}}],
        [{"node_sets": [{"pools": [{"name": name, "status": "ONLINE", **OSMO[name]} for name in OSMO]}] * 2}],
    ],
)
def test_osmos_pools_are_found_in_each_of_its_layouts(convert, written):
    result = convert(written, "-o", "json")
    terms = checked(result).limits(100, NOW)
    assert (terms["train-a"], terms["sim"]) == (PoolLimits(None, 30, 1, 70), PoolLimits(None, 50, 3))
    for said in ("is renamed train-a", "platforms: is not carried over", "give --namespace"):
        assert said in result.stderr


def test_a_pool_called_default_is_said_to_be_open_to_all(convert):
    assert "every namespace that no pool names" in convert([{"default": OSMO["sim"]}]).stderr


def test_an_osmo_pool_is_opened_to_the_namespace_of_its_backend(convert):
    result = convert([{"pools": OSMO, "backends": {"b": {"k8s_namespace": "flows"}}}])
    assert checked(result).pool_of("flows", "sim") == "sim"


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ([algorithm(queue=None, fraction=0.5)], "f.yaml:6: kaiObject.queue: missing"),
        ([{"gpu": 1, "kaiObject": {}}], "kaiObject.queue: missing"),
        ([algorithm(fraction=50)], "kaiObject.fraction: '50' is not a part of a GPU"),
        ([algorithm(memory=512)], "give a size with its unit"),
        ([algorithm(fractoin=0.5)], "did you mean 'fraction'?"),
        ([algorithm(gpu=1) | {"name": "my algo"}], "name: 'my algo' cannot be a label"),
        ([algorithm(gpu=1.5)], "gpu: '1.5' is not"),
        ([queue("q", ("many", 1, -1))], "spec.resources.gpu.quota: 'many' is not a number of GPUs"),
        ([queue("q", (0, 1, -1), parentQueue="q")], "cycle of parents"),
        ([{"pools": {"a_b": {}, "a-b": {}}}], "another pool is also called a-b"),
        ([queue("q", (1, 1, 1)) | {"kind": "QUEUE"}], "kind: write Queue"),
        ([algorithm(gpu=1), queue("q", ())], "convert them by themselves"),
        (
            [{"apiVersion": "v1", "kind": "Pod", "spec": {"resources": {"gpu": 1}}}, "text"],
            "nothing to convert",
        ),
    ],
)
def test_a_mistake_gets_status_2_its_cause_and_no_output(convert, written, said):
    result = convert(written)
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr
