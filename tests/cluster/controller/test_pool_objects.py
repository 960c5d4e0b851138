"""What the API server makes of Pools by their schema alone, with no webhook."""

import json
from pathlib import Path

import pytest

from fairslice.core.pool_specs.policy import read_policy
from hack.cluster.waiting import wait_until
from tests.core.pools.objects import NOW, pool

pytestmark = pytest.mark.cluster

EXAMPLE = Path(__file__).parents[3] / "docs/examples/pools.yaml"


@pytest.fixture
def kubectl(control_plane):
    kubectl = control_plane.kubectl
    wait_until("Pools are served", lambda: "pools" in kubectl("api-resources", "--api-group=fairslice.io"))
    yield kubectl
    kubectl("delete", "pools", "--all")


def test_the_example_and_figures_of_every_form_are_stored_and_mean_the_same(kubectl):
    kubectl("apply", "--filename=-", stdin=EXAMPLE.read_text())
    kubectl.apply(pool("half", guarantee=0.5, weight="1.5", maximum=-1))
    policy, mistakes = read_policy(kubectl.list("pools"))
    guarantees = {name: terms.guarantee_gpus for name, terms in policy.limits(10, NOW).items()}
    assert mistakes == []
    assert guarantees.items() >= {"half": 0.5, "research": 30, "notebooks": 3, "product": 23.5}.items()


def test_an_unknown_key_from_a_lax_client_is_not_pruned_before_the_webhook_can_refuse_it(kubectl):
    written = pool("a", maximun=3, schedules=[{"timeZone": "UTC", "weight": 2, "huors": "1-2"}]) | {
        "weight": 2
    }
    options = ["--validate=false", "--dry-run=server", "--output=json", "--filename=-"]
    _, mistakes = read_policy([json.loads(kubectl("create", *options, stdin=json.dumps(written)))])
    assert [each.path[-1] for each in mistakes] == ["weight", "maximun", "huors"]


def test_kubectl_get_shows_the_status(kubectl):
    kubectl.apply(pool("a", guarantee="30%"))
    status = {"guarantee": 2.4, "inUse": 3, "borrowed": 0.6, "measured": 1.25, "waiting": 7}
    kubectl(
        "patch", "pool/a", "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}"
    )
    heading, row = (" ".join(line.split()[:-1]) for line in kubectl("get", "pools").splitlines())
    assert (heading, row) == ("NAME GUARANTEE IN USE BORROWED MEASURED WAITING", "a 2.4 3 0.6 1.25 7")
