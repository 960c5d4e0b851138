import random
from collections import Counter
from dataclasses import replace

import pytest

from fairslice.core.allocation.plans import PLAN, Place, PodPlan
from fairslice.core.allocation.slices import count_reserved, grants_of
from fairslice.core.devices.gpus import Gpu
from fairslice.core.devices.links import Links
from fairslice.core.dra import allocation, preparation
from fairslice.core.dra.devices import offer
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import ClaimUse, Container, Pod
from fairslice.core.shares import Share
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.units import GIB

CARDS = {uuid: Gpu(uuid, index, index, "T4", 16 * GIB) for index, uuid in enumerate(["GPU-A", "GPU-B"])}


def result(request="gpu", device="gpu-a", memory="1Gi", time="0", **fields):
    consumed = {"consumedCapacity": {"memory": memory, "time": time}}
    return {
        "request": request,
        "driver": "gpu.fairslice.io",
        "pool": "n",
        "device": device,
        **consumed,
        **fields,
    }


def claim(*results, name="c", config=(), requests=()):
    status = {"allocation": {"devices": {"results": results, "config": config}}}
    return {
        "metadata": {"name": name, "uid": name},
        "spec": {"devices": {"requests": requests}},
        "status": status,
    }


def pod(name="c", annotations=None, **requests):
    """Each keyword is a container, with the requests that it names."""
    uses = {
        key: tuple(ClaimUse(name, each) for each in own) for key, own in (requests or {"main": [""]}).items()
    }
    return Pod("ns", name, name, {key: Container(claims=own) for key, own in uses.items()}, annotations or {})


def prepare(item, its_pod, tenants=()):
    wanted, made = list(preparation.wanted_tenants(item, its_pod, CARDS)), []
    for each, ids in preparation.choose_slices(wanted, its_pod, CARDS, tenants, {}):
        owner = Owner("ns", its_pod.name, each.part.containers[0], its_pod.uid)
        tenant = Tenant(str(owner), 0, 0, tuple(ids), 0, Share.of_time(0), owner=owner, claim=each.part)
        made.append(tenant.with_grants(grants_of(ids), CARDS, in_slices=True))
    return made


def test_the_memory_promised_never_exceeds_a_gpu_whatever_is_allocated():
    chance, tenants, outcomes = random.Random(1), [], Counter()
    for number in range(400):
        if tenants and chance.random() < 0.5:
            tenants.pop(chance.randrange(len(tenants)))
        results = [
            result(f"r{n}", chance.choice(["gpu-a", "gpu-b"]), f"{chance.randint(1, 9000)}Mi")
            for n in range(2)
        ]
        its_pod = pod(f"c{number}", **chance.choice([{}, {"a": ["r0"], "b": ["r1"]}]))
        try:
            tenants += prepare(claim(*results, name=its_pod.name), its_pod, tenants)
            outcomes["prepared"] += 1
        except InputError as error:
            outcomes[type(error).__name__] += 1
        for gpu, card in CARDS.items():
            assert sum(each.quota_bytes.get(gpu, 0) for each in tenants) <= card.usable_bytes
    assert len(outcomes) == 3 and min(outcomes.values()) > 30


@pytest.mark.parametrize(
    ("item", "its_pod", "phrase"),
    [
        (claim(result(consumedCapacity={})), pod(), "DRAConsumableCapacity"),
        (claim(result(adminAccess=True)), pod(), "adminAccess"),
        (claim(result(device="padding-0")), pod(), "no GPU 'padding-0'"),
        (claim(result(memory="0")), pod(), "no memory"),
        (claim(result(), result()), pod(), "one GPU twice"),
        (claim(result("a"), result("b", "gpu-b")), pod(x=[""], y=["a"]), "x and y share request a"),
        (
            claim(
                result(), config=[{"opaque": {"driver": "gpu.fairslice.io", "parameters": {"timelimit": 1}}}]
            ),
            pod(),
            "did you mean 'timeLimit'",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(item, its_pod, phrase):
    with pytest.raises(InputError, match=phrase):
        prepare(item, its_pod)


def test_a_container_cannot_have_two_claims_and_one_is_prepared_once():
    both = Pod("ns", "p", "p", {"main": Container(claims=(ClaimUse("c"), ClaimUse("d")))})
    tenants = prepare(claim(result()), both)
    assert not prepare(claim(result()), both, tenants)
    with pytest.raises(InputError, match="from the claims c and d"):
        prepare(claim(result(), name="d"), both, tenants)


def test_a_node_with_a_controller_takes_only_what_that_has_planned():
    plan = PodPlan(places=(Place(containers=("main",), gpus=("GPU-A",), slices=4),))
    planned = pod(annotations={PLAN: plan.text()})

    def check(device, its_pod):
        wanted = list(preparation.wanted_tenants(claim(result(device=device)), its_pod, CARDS))
        preparation.check_new(wanted, its_pod, CARDS, has_controller=True)

    check("gpu-a", planned)
    for mistake in (("gpu-b", planned), ("gpu-a", pod())):
        with pytest.raises(InputError, match="would go round the pools"):
            check(*mistake)


def test_an_init_container_hands_its_slices_on_but_a_sidecar_keeps_its_own():
    sizes = {"side": (4, "sidecar"), "init": (60, "init"), "a": (30, "app"), "b": (20, "app")}
    plan = PodPlan(places=(Place(containers=tuple(sizes), gpus=("GPU-A",), slices=64),))
    spec, mappings, bookings = allocation.extended_claim(plan, {"GPU-A": 64})
    containers = {
        name: Container(sizes[name][0], kind=sizes[name][1], claims=(ClaimUse("c", each["requestName"]),))
        for each in mappings
        for name in [each["containerName"]]
    }
    its_pod = Pod("ns", "p", "p", containers, extended_claim="c")
    tenants = prepare(
        claim() | {"status": allocation.claim_status(spec, bookings, its_pod, "n", str)}, its_pod
    )

    side, init, a, b = (each.slice_set for each in tenants)
    assert list(map(len, (side, init, a, b))) == [4, 60, 30, 20]
    assert side.isdisjoint(init) and a.isdisjoint(b) and a | b <= init
    assert count_reserved("GPU-A", tenants) == sum(each.slices for each in bookings) == 64


def test_booked_time_is_guaranteed_and_the_rest_goes_by_memory():
    def shares(*amounts):
        tenants = []
        for number, (memory, time) in enumerate(amounts):
            asked = [{"name": "gpu", "exactly": {"capacity": {"requests": {"time": time}}}}] if time else []
            item = claim(result(memory=memory, time=time or "0"), name=f"c{number}", requests=asked)
            tenants += prepare(item, pod(f"c{number}"), tenants)
        most = preparation.guaranteed_time(tenants)
        return [
            preparation.configure(t, pod(t.owner.pod), None, most[t.name])[0].share.guarantee for t in tenants
        ]

    assert shares(("4Gi", None), ("1Gi", "500"), ("4Gi", "0")) == [0.25, 0.5, 0]
    assert shares(("4Gi", None), ("8Gi", None), ("1Gi", "700")) == pytest.approx([0.1, 0.2, 0.7])
    assert shares(("1Gi", "900"), ("1Gi", "600")) == pytest.approx([0.6, 0.4])  # booked twice
    assert shares(("16Gi", None)) == [1]


def test_an_annotation_overrides_the_claims_parameter():
    config = [
        {"opaque": {"driver": "gpu.fairslice.io", "parameters": {"timeLimit": 0.5, "latencySensitive": True}}}
    ]
    (tenant,) = prepare(claim(result(), config=config), pod())
    for annotations, limit in (({}, 0.5), ({"fairslice.io/time-limit": "0.3"}, 0.3)):
        share = preparation.configure(tenant, pod(annotations=annotations), None, 1)[0].share
        assert (share.limit, share.latency_sensitive) == (limit, True)


def test_the_offer_leaves_out_faulty_gpus_withheld_memory_and_links_that_are_not_there():
    linked = replace(CARDS["GPU-A"], links=Links(nvlink_group=0))
    cards = [linked, CARDS["GPU-B"], replace(linked, uuid="GPU-C", fault="it is lost")]
    first, second = offer(cards, {"GPU-B": 4}, padded=False)
    assert [each["capacity"]["memory"]["value"] for each in (first, second)] == ["16384Mi", "15360Mi"]
    assert first["attributes"]["nvlinkGroup"] == {"int": 0} and "nvlinkGroup" not in second["attributes"]
