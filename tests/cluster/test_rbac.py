"""What the agent's service account may do. The tests of annotations show that it suffices."""

import json

import pytest

from hack.cluster.waiting import wait_until

pytestmark = pytest.mark.cluster

USUAL = {("list", "", "pods"), ("watch", "", "pods"), ("create", "", "events")}


def permissions(kubectl, account):
    """Everything that the API server says the account may do, as (verb, group, resource)."""
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": kubectl.namespace},
    }
    as_account = f"--as=system:serviceaccount:fairslice:{account}"
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    answer = kubectl("create", as_account, f"--raw={path}", "--filename=-", stdin=json.dumps(review))
    return {
        (verb, group, resource)
        for rule in json.loads(answer)["status"]["resourceRules"]
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    }


@pytest.mark.parametrize("namespace", ["fairslice", "default"])
def test_the_agent_may_only_read_pods_and_create_events(agent, namespace):
    kubectl = agent.kubectl.within(namespace)

    assert permissions(kubectl, "fairslice-agent") - permissions(kubectl, "default") == USUAL


@pytest.mark.usefixtures("right_to_evict")
def test_the_eviction_manifest_adds_only_the_right_to_evict(agent):
    def added():
        return permissions(agent.kubectl, "fairslice-agent") - permissions(agent.kubectl, "default") - USUAL

    assert wait_until("the API server has read the new role", added) == {("create", "", "pods/eviction")}
