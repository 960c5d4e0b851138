"""What the webhook makes of a pod, and what the extender then reads in it."""

import copy
import json
from collections import Counter

import pytest

from fairslice.core.ecosystem.related import Related
from fairslice.core.ecosystem.translation import Destination, translate
from fairslice.core.errors import InputError
from fairslice.core.placement.model import GpuType
from fairslice.core.pool_specs.policy import PoolPolicy, read_policy
from fairslice.core.requests.mutable_pod import MutablePod
from fairslice.core.requests.pods import Container, Pod
from fairslice.core.requests.request import POOL, RESOURCE, TICKET
from fairslice.core.scheduling import admission
from fairslice.core.scheduling.admission import admit_beneath_kai
from fairslice.core.scheduling.demand import demand_of
from tests.cluster.deciding import ours
from tests.core.pools.objects import pool

T4, A10, A100 = GpuType("Tesla T4", 59), GpuType("NVIDIA A10", 89), GpuType("NVIDIA A100-SXM4-80GB", 317)
CARDS = Counter({T4: 2, A10: 1, A100: 8})
ALL = ("kai", "hkube", "hami")


def draft(settings=None, foreign=None, labels=None, node="", **containers):
    """A container's kind is in its name."""
    limits = {name: ours(each) for name, each in (containers or {"main": {}}).items()}
    kinds = {name: next((k for k in ("init", "sidecar") if name.startswith(k)), "app") for name in limits}
    return MutablePod(
        "team", ours(settings or {}) | (foreign or {}), ours(labels or {}), limits, kinds, node=node
    )


def admit(pod, systems, cards, policy, taken_over=()):
    translate(pod, Destination(systems, cards, policy), Related())
    return admission.admit(pod, cards, policy, taken_over)


def parts(pod, dialects=ALL, cards=CARDS):
    admit(pod, dialects, cards, PoolPolicy())
    again = copy.deepcopy(pod)
    admit(again, dialects, cards, PoolPolicy())
    assert (again.limits, again.annotations) == (pod.limits, pod.annotations), "a second review changed it"
    containers = {
        n: Container(int(each.get(RESOURCE, 0)), kind=pod.kinds[n]) for n, each in pod.limits.items()
    }
    return demand_of(Pod("team", "p", "uid", containers, pod.annotations), cards).parts


def accepted(part):
    return {card for card in CARDS if part.accepts(card)}


@pytest.mark.parametrize(("size", "slices"), [("4Gi", 16), ("4097Mi", 17), ("1G", 4), ("1e9", 4), ("1Mi", 1)])
def test_a_size_is_rounded_up_to_slices(size, slices):
    assert parts(draft(main={"gpu-memory": size}))[0].slices == slices


@pytest.mark.parametrize("count", [2, 3, 5, 7, 10])
def test_one_nth_of_a_card_fits_n_times_on_any_card(count):
    (part,) = parts(draft({"fraction": f"{1 / count:.6f}"}))
    assert {card: part.slices_on(card.slices) for card in accepted(part)} == {
        c: c.slices // count for c in CARDS
    }


def test_a_fraction_is_exact_and_of_the_chosen_model():
    assert parts(draft({"fraction": 0.29}), cards=Counter({GpuType("X", 100): 1}))[0].slices == 29
    assert parts(draft({"fraction": 0.5, "gpu-model": "t4"}))[0].slices == 29


@pytest.mark.parametrize(
    ("models", "cards"),
    [("A10", {A10}), ("a100, T4", {A100, T4}), ("A100 80GB", {A100}), ("!T4", {A10, A100}), ("H100", set())],
)
def test_a_model_matches_by_whole_words(models, cards):
    assert accepted(parts(draft({"gpu-model": models}, main={"slices": 4}))[0]) == cards


def test_more_slices_than_any_card_has_are_whole_gpus():
    (part,) = parts(draft(main={"slices": 4 * 317}))
    assert (part.gpus, part.slices) == (4, 317)


def test_a_size_that_no_card_has_does_not_become_several_gpus():
    pod = draft(main={"gpu-memory": f"{2 * 317 * 256}Mi"})
    assert parts(pod)[0].gpus == 1
    assert "the pod will wait" in pod.warnings[0]


def test_the_pods_fraction_is_for_its_first_container_and_its_other_settings_for_all():
    own = json.dumps({"third": {"fraction": 0.1, "time-share": 0}})
    pod = draft(
        {"fraction": 0.5, "time-share": 0.2, "containers": own},
        main={},
        second={"slices": 4},
        third={},
        plain={},
    )
    assert [(each.slices, each.time_ppm) for each in parts(pod)] == [(29, 200_000), (5, 0), (4, 200_000)]
    assert pod.limits["plain"] == {}


@pytest.mark.parametrize(
    ("containers", "slices"),
    [
        ({"init": 40, "main": 10, "other": 20}, 40),
        ({"init": 10, "main": 10, "other": 20}, 30),
        ({"sidecar": 8, "init": 40, "main": 10}, 48),
        ({"init": 40, "sidecar": 8, "main": 10}, 40),
    ],
)
def test_a_pod_whose_init_container_asks_needs_its_effective_request_on_one_gpu(containers, slices):
    (part,) = parts(draft(**{name: {"slices": count} for name, count in containers.items()}))
    assert part.slices == slices


@pytest.mark.parametrize(
    ("pod", "cause"),
    [
        (draft(main={"gpu-memory": "500m"}), "less than 1Mi"),
        (draft(main={"gpu-memory": "0"}), "less than 1Mi"),
        (draft(main={"gpu-memory": "4Ti"}), "no GPU is that large"),
        (draft(main={"slices": "1e1002"}), "no GPU is that large"),
        (draft(main={"slices": "9E"}), "no GPU is that large"),
        (draft(main={"gpu-memory": "4Gi", "slices": 4}), "which differ"),
        (draft(main={"fraction": "500m"}), "move it to the pod's annotations"),
        (draft(main={"slices": 4, "nvidia.com/gpu": 1}), "remove one"),
        (draft({"gpus": 2}, main={"slices": 5}), "a multiple of 2"),
        (draft({"gpus": 17}, main={"slices": 17}), "from 1 to 16"),
        (draft({"gpus": 2}, init={"slices": 4}, main={"slices": 4}), "only one GPU"),
        (draft({"time-share": 0.6}, init={"slices": 4}, a={"slices": 4}, b={"slices": 4}), "add up to 1.2"),
        (draft({"fraction": 0.001}), "less than 256Mi"),
        (draft({"fraction": 0.5, "gpu-model": "H100"}, init={"slices": 4}, main={}), "ask for a size"),
        (draft({"fraction": 0.5}, node="n"), "by model, size and links"),
        (draft({"fraction": 0.5}, main={"slices": 4}), "which differ"),
        (draft({"gpu-model": ","}, main={"slices": 4}), "write it like"),
        (draft({"time-share": 0.5}), "no container asks for a GPU"),
        (draft({"gang-size": 2}, main={"slices": 4}), "needs both"),
        (draft({"checkpoint-time": "2030-01-01"}, main={"slices": 4}), "write it like 2030"),
        (draft(labels={"pol": "a"}, main={"slices": 4}), "did you mean 'fairslice.io/pool'"),
        (draft({"gpu-model": "T4"}, node="n", main={"slices": 4}), "use a nodeSelector"),
        (draft(foreign={"gpu-fraction": "0.5", "gpu-memory": "512"}), "remove one"),
        (draft(foreign={"gpu-memory": "4Gi"}), "write a whole number"),
        (
            draft(foreign={"gpu-fraction": "0.5", "gpu-fraction-container-name": "mian"}),
            "did you mean 'main'",
        ),
        (draft(main={"nvidia.com/gpumem": "16Gi"}), "a plain number of MiB"),
        (draft(main={"nvidia.com/gpucores": 130}), "at most 100"),
        (
            draft(foreign={"nvidia.com/use-gpuuuid": "GPU-1"}, main={"nvidia.com/gpumem": 9}),
            "cannot be honoured",
        ),
    ],
)
def test_a_mistake_is_named(pod, cause):
    with pytest.raises(InputError) as error:
        admit(pod, ALL, CARDS, PoolPolicy())
    assert cause in str(error.value)


def test_a_pod_with_only_a_pool_label_is_left_alone_and_a_gangs_launcher_is_not():
    plain, launcher = draft(labels={"pool": "x"}), draft({"gang-size": 2}, labels={"gang": "g"})
    assert not admit(plain, (), CARDS, PoolPolicy()) and not admit(launcher, (), CARDS, PoolPolicy())
    assert (plain.scheduler, plain.gated) == ("default-scheduler", False)
    assert (launcher.scheduler, launcher.gated) == ("fairslice", True)


def test_kais_request_goes_to_the_container_that_it_names():
    asked = {"gpu-memory": "2000", "gpu-fraction-container-name": "second", "gpu-fraction-num-devices": "2"}
    pod = draft(foreign=asked, main={}, second={})
    assert [(each.gpus, each.slices) for each in parts(pod)] == [(2, 8)]
    assert pod.limits == {"main": {}, "second": {RESOURCE: "16"}}


@pytest.mark.parametrize("key", ["kai.scheduler/queue", "runai/queue"])
def test_kais_queue_is_a_pool_that_the_namespace_must_be_named_in(key):
    policy, _ = read_policy([pool("mine", namespaces=["team"]), pool("theirs")])
    mine, theirs = (draft(foreign={"gpu-fraction": "0.5"}, labels={key: name}) for name in ("mine", "theirs"))
    admit(mine, ["kai"], CARDS, policy)
    assert (mine.labels[POOL], mine.gated) == ("mine", True)
    with pytest.raises(InputError, match="does not name namespace team"):
        admit(theirs, ["kai"], CARDS, policy)


def test_hkubes_documented_example_is_one_shared_gpu_with_512_mib_and_half_the_time():
    pod = draft(
        foreign={"gpu-memory": "512", "gpu-fraction": "0.5"}, worker={}, algorunner={"nvidia.com/gpu": 1}
    )
    assert [(each.gpus, each.slices, each.time_ppm) for each in parts(pod, ["hkube"])] == [(1, 2, 500_000)]
    assert pod.limits == {"worker": {}, "algorunner": {RESOURCE: "2"}}


@pytest.mark.parametrize(
    ("limits", "wanted"),
    [
        ({"gpu": 2, "gpumem": "3k"}, (2, 12, None)),
        ({"gpu": 1, "gpumem-percentage": 50, "gpucores": 25}, (1, 44, 250_000)),
        ({"gpu": 1, "gpucores": 100, "priority": 0}, (1, 89, 1_000_000)),
    ],
)
def test_hamis_limits_and_choice_of_model_are_kept(limits, wanted):
    models = {"nvidia.com/use-gputype": "A10,T4", "nvidia.com/nouse-gputype": "T4"}
    pod = draft(foreign=models, main={f"nvidia.com/{key}": value for key, value in limits.items()})
    (part,) = parts(pod, ["hami"])
    assert ((part.gpus, part.slices, part.time_ppm), accepted(part)) == (wanted, {A10})
    assert pod.limits["main"].keys() == {RESOURCE}


@pytest.mark.parametrize(
    ("settings", "host_gib", "cause"),
    [
        ({}, 16, "request more `memory`"),
        ({"gpu-memory-limit": "2Gi"}, 17, "less than the 4Gi that it asks for"),
        ({"gpu-memory-limit": "16Ti"}, 17, "check the unit"),
        ({"gpus": 2}, 17, "cannot borrow"),
        ({"latency-sensitive": "true"}, 17, "cannot borrow"),
        ({"gpu-memory-shown": "all"}, 17, "write guarantee or limit"),
        ({"gpu-memory-resize": "lots"}, 17, "gpu-memory-resize"),
    ],
)
def test_a_limit_needs_host_memory_for_its_copy_and_a_container_that_can_be_suspended(
    settings, host_gib, cause
):
    def borrower(changes, host_gib):
        pod = draft({"gpu-memory-limit": "16Gi"} | changes, main={"gpu-memory": "4Gi"})
        pod.host_memory_bytes = {"main": host_gib << 30}
        return pod

    assert parts(borrower({}, 17))[0].slices == 16
    with pytest.raises(InputError, match=cause):
        parts(borrower(settings, host_gib))


@pytest.mark.parametrize("key", ["gpu-memory-resize", "gpu-memory-limit"])
def test_beneath_kai_memory_is_not_elastic(key):
    with pytest.raises(InputError, match="KAI books"):
        admit_beneath_kai(draft({key: "8Gi"}, {"gpu-fraction": "0.5"}))


def test_a_dialect_that_is_not_switched_on_is_not_read():
    pod = draft(foreign={"gpu-fraction": "0.5"}, main={"nvidia.com/gpumem": 3000})
    assert not admit(pod, ["hkube"], CARDS, PoolPolicy())
    assert pod.limits == {"main": {"nvidia.com/gpumem": "3000"}}


def test_beneath_kai_only_kais_container_gets_a_ticket_and_slices_are_refused():
    pod = draft(foreign={"gpu-fraction": "0.5"}, init={}, main={}, other={})
    pod.scheduler = "kai-scheduler"
    admit_beneath_kai(pod)
    assert pod.limits == {"init": {}, "main": {TICKET: "1"}, "other": {}}
    with pytest.raises(InputError, match="use its gpu-fraction"):
        admit_beneath_kai(draft(main={"slices": 4}))


@pytest.mark.parametrize(
    ("containers", "default", "chosen"),
    [
        (["istio-proxy", "app", "other"], None, "app"),
        (["first", "second"], "second", "second"),
        (["first", "second"], "absent", "first"),
        (["envoy"], None, "envoy"),
    ],
)
def test_a_fraction_goes_to_the_main_container_and_stays_there(containers, default, chosen):
    named = {"kubectl.kubernetes.io/default-container": default} if default else {}
    pod = draft({"fraction": 0.5}, named, **{name: {} for name in containers})
    parts(pod)
    pod.limits, pod.kinds = {"unknown-proxy": {}, **pod.limits}, {"unknown-proxy": "app", **pod.kinds}
    assert len(parts(pod)) == 1
    assert [name for name, limits in pod.limits.items() if limits] == [chosen]


def test_beneath_kai_a_second_review_gives_a_new_first_container_no_ticket():
    pod = draft(foreign={"gpu-fraction": "0.5"})
    pod.scheduler = "kai-scheduler"
    admit_beneath_kai(pod)
    pod.limits, pod.kinds = {"unknown-proxy": {}, **pod.limits}, {"unknown-proxy": "app", **pod.kinds}
    admit_beneath_kai(pod)
    assert pod.limits == {"unknown-proxy": {}, "main": {TICKET: "1"}}


def test_a_fraction_is_admitted_with_no_cards_and_then_fits_any():
    (part,) = parts(pod := draft({"fraction": 0.5}), cards=Counter())
    assert [part.slices_on(card.slices) for card in CARDS if part.accepts(card)] == [29, 44, 158]
    assert parts(pod)[0].slices == 29, "a copy of it is stated anew"


def test_beside_an_init_containers_request_a_fraction_is_of_the_commonest_card():
    (part,) = parts(draft({"fraction": 0.5}, init={"slices": 4}, main={}))
    assert (part.slices, accepted(part)) == (158, {A100})
