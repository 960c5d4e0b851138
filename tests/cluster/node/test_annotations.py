"""A pod's annotations are followed live, and a bad one never means "unlimited"."""

import json

import pytest

from tests.cluster.observe import Ledger, assert_metric_becomes
from tests.cluster.pods import container, pod

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("agent")]


def test_a_time_limit_can_be_set_changed_and_removed_while_the_pod_runs(agent, namespace):
    namespace.start(pod("busy", container(4, "spin")))
    ledger = Ledger(agent, namespace)

    for limit in (0.1, 0.4):
        namespace.annotate("busy", "time-limit", limit)
        ledger.assert_limits({"busy": limit})

    namespace.kubectl("annotate", "pod", "busy", "fairslice.io/time-limit-")
    ledger.assert_limits({"busy": 1})


def test_a_changed_share_changes_the_split(agent, namespace):
    namespace.start(pod("one", container(30, "spin")), pod("other", container(30, "spin")))
    ledger = Ledger(agent, namespace)
    ledger.assert_split({"one": 0.5, "other": 0.5})

    namespace.annotate("one", "time-share", 0.1)
    namespace.annotate("other", "time-share", 0.4)

    ledger.assert_split({"one": 0.2, "other": 0.8})


def test_each_container_can_have_settings_of_its_own(agent, namespace):
    settings = {"time-limit": "0.15", "containers": json.dumps({"special": {"time-limit": "0.5"}})}
    namespace.start(
        pod("pair", container(4, "spin"), container(4, "spin", name="special"), settings=settings)
    )

    Ledger(agent, namespace).assert_limits({"pair": 0.15, "pair/special": 0.5})


def test_a_bad_annotation_is_named_in_an_event_and_the_default_share_becomes_a_limit(agent, namespace):
    mistakes = {
        "above-one": ({"time-share": "2"}, ["fairslice.io/time-share", "0 to 1"]),
        "no-number": ({"time-limit": "half"}, ["fairslice.io/time-limit", "half"]),
        "no-json": ({"containers": "{main"}, ["fairslice.io/containers", "not JSON"]),
        "misspelt": ({"time-limt": "0.5"}, ["time-limt", "did you mean"]),
    }
    namespace.start(*(pod(name, container(8, "spin"), settings=bad) for name, (bad, _) in mistakes.items()))

    for name, (_, phrases) in mistakes.items():
        namespace.warning(name, *phrases)
    # With no limit, each would have a quarter.
    Ledger(agent, namespace).assert_limits(dict.fromkeys(mistakes, 8 / 63))


def test_a_bad_edit_leaves_the_last_good_settings_in_force(agent, namespace):
    namespace.start(pod("busy", container(4, "spin"), settings={"time-limit": "0.4"}))
    ledger = Ledger(agent, namespace)
    ledger.assert_limits({"busy": 0.4})

    namespace.annotate("busy", "time-limit", "40%")

    namespace.warning("busy", "fairslice.io/time-limit", "40%")
    ledger.assert_limits({"busy": 0.4})


def test_a_share_above_the_pods_part_of_the_memory_is_cut_down_with_a_warning(agent, namespace):
    namespace.start(
        pod("bold", container(8, "spin"), settings={"time-share": "0.9"}),
        pod("modest", container(24, "spin")),
    )

    namespace.warning("bold", "time-share")
    Ledger(agent, namespace).assert_split({"bold": 0.25, "modest": 0.75})
    assert_metric_becomes(agent, namespace, "time_share_ratio", {"bold": 8 / 63, "modest": 24 / 63})
