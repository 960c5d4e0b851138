import json

import pytest

from fairslice.core.dra.requests import translate
from fairslice.core.errors import InputError
from fairslice.core.placement.placer import POLICIES, Placer
from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.claim_admission import admit_claims
from fairslice.core.scheduling.demand import demand_of
from fairslice.kube.pod_drafts import read_draft, write_spec
from fairslice.kube.pods import claims_named_by, containers_of, read_pod
from tests.cluster.claims import DRIVER, claim, claiming, request
from tests.cluster.deciding import pod

LINKED = {"matchAttribute": f"{DRIVER}/nvlinkGroup"}


def reviewed(item, *claims):
    """The pod as the webhook leaves it, or None if it has no claim of ours."""
    specs = {each["metadata"]["name"]: each["spec"] for each in claims}
    draft = read_draft("default", claiming(item, *specs))
    uses = {each["name"]: claims_named_by(each) for each, _ in containers_of(item["spec"])}
    if not (claimed := translate(draft, uses, specs)):
        return None
    admit_claims(draft, claimed, specs, SchedulerCache(Placer(POLICIES["pack"]())), PoolPolicy(), ())
    write_spec(draft, item["spec"])
    item["metadata"] |= {"annotations": draft.annotations, "labels": draft.labels, "uid": "p"}
    return item


def choosing(expression):
    item = request(memory="1Gi")
    item["exactly"]["selectors"] = [{"cel": {"expression": expression}}]
    return item


def test_a_claim_is_placed_as_the_same_limits_would_be_and_a_second_review_changes_nothing():
    asked = claim(
        "c",
        request("a", memory="4000Mi", time="200"),
        request("b", memory="4000Mi", time="200"),
        constraints=[LINKED],
    )
    item = reviewed(pod("p"), asked)
    (part,) = demand_of(read_pod(item), ()).parts

    assert (part.gpus, part.slices, part.time_ppm, part.needs_nvlink) == (2, 16, 200_000, True)
    assert item["spec"]["containers"][0]["resources"]["limits"] == {}
    assert (item["spec"]["schedulerName"], item["spec"].get("nodeSelector")) == ("fairslice-claims", None)
    assert item["metadata"]["annotations"]["fairslice.io/time-share"] == "0.2"
    assert reviewed(json.loads(json.dumps(item)), asked) == item


def test_a_claim_with_no_memory_is_a_whole_gpu_and_other_drivers_claims_are_left_to_the_scheduler():
    nic = claim("nic", request(device_class="nic.example"))
    item = reviewed(pod("p"), claim("c", request()), nic)
    assert demand_of(read_pod(item), ()).parts[0].fraction_ppm == 1_000_000
    assert item["spec"]["schedulerName"] == "fairslice"
    assert reviewed(pod("p"), nic) is None


def test_a_selector_on_the_model_is_kept():
    item = reviewed(pod("p"), claim("c", choosing(f"device.attributes['{DRIVER}'].model == 'NVIDIA A10'")))
    assert (
        json.loads(item["metadata"]["annotations"]["fairslice.io/containers"])["main"]["gpu-model"]
        == "NVIDIA A10"
    )


@pytest.mark.parametrize(
    ("item", "claims", "phrase"),
    [
        (pod("p"), [claim("c", choosing("device.driver != ''"))], "claim c: the selector"),
        (pod("p"), [claim("c", {"name": "g", "firstAvailable": [request()["exactly"]]})], "firstAvailable"),
        (pod("p"), [claim("c", request(), request("nic", device_class="nic.example"))], "claim of their own"),
        (pod("p"), [claim("c", request(), constraints=[{"matchAttribute": "a/b"}])], "the only constraints"),
        (pod("p"), [claim("c", request(), parameters={"timeLimit": 30})], "time-limit is '30'"),
        (pod("p"), [claim("c", request(time="600"), parameters={"timeLimit": 0.5})], "is above time-limit"),
        (pod("p"), [claim("c", request()), claim("d", request())], "from the claims c and d"),
        (pod("p", {"gpu-memory": "1Gi"}), [claim("c", request())], "use one way"),
        (pod("p", settings={"fraction": 0.5}), [claim("c", request())], "remove fairslice.io/fraction"),
        (pod("p", nodeName="n"), [claim("c", request())], "use a nodeSelector"),
        (pod("p", schedulerName="other"), [claim("c", request(memory="1Gi"))], "remove schedulerName"),
    ],
)
def test_what_the_controller_cannot_allocate_is_refused_by_name(item, claims, phrase):
    with pytest.raises(InputError, match=phrase):
        reviewed(item, *claims)
