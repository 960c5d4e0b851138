"""A pool's rule for pods that do not use their GPUs."""

import pytest

from fairslice.core.pools.model import EvictionCause, IdleRule, PoolLimits
from fairslice.core.units import SECOND
from tests.core.pools.rig import FIRM, Cluster, nodes, victims

MINUTE = 60 * SECOND


@pytest.mark.parametrize(
    ("rule", "idle_minutes", "goes"),
    [(None, 99, False), (IdleRule(30 * MINUTE), 29, False), (IdleRule(30 * MINUTE), 30, True)],
)
def test_an_idle_pod_goes_before_any_pool_that_borrows_more(rule, idle_minutes, goes):
    cluster = Cluster({"owner": PoolLimits(None, 1), "notebooks": PoolLimits(idle=rule)}, nodes(4, 1))
    [idle] = cluster.run("notebooks", "n0/0", priority=90, idle_ns=idle_minutes * MINUTE)
    cluster.run("default", "n1/0", "n2/0", "n3/0", priority=0)
    assert not cluster.decide().evictions
    cluster.submit("owner", 1, FIRM)
    (victim,) = victims(cluster.decide())
    assert (victim == idle) == goes


def evicting():
    return Cluster({"a": PoolLimits(None, 4, idle=IdleRule(30 * MINUTE, 10 * MINUTE))}, nodes(1, 4))


def test_it_is_evicted_once_it_has_been_warned_and_seen_idle_for_the_whole_warning():
    cluster = evicting()
    [key] = cluster.run("a", "n0/0", idle_ns=99 * MINUTE)
    cluster.run("a", "n0/1", priority=FIRM, idle_ns=99 * MINUTE)
    assert (list(cluster.decide().idle), cluster.decide().evictions) == ([key], [])
    cluster.change(key, idle_warned_ns=cluster.now_ns)
    cluster.wait(599)
    assert not cluster.decide().evictions
    cluster.wait(1)
    assert [each[:2] for each in cluster.decide().evictions] == [(key, EvictionCause.IDLE)]
    cluster.change(key, idle_ns=39 * MINUTE)  # its node has fallen silent
    assert not cluster.decide().evictions
    cluster.change(key, idle_ns=0)
    assert not cluster.decide().idle


def test_a_gang_is_idle_only_if_all_its_members_are_and_a_budget_holds():
    cluster = evicting()
    first, second = cluster.run("a", "n0/0", "n0/1", gang="g", idle_ns=99 * MINUTE, idle_warned_ns=0)
    assert victims(cluster.decide()) == [first, second]
    cluster.change(first, budgets=("none-allowed",))
    assert (len(cluster.decide().idle), cluster.decide().evictions) == (2, [])
    cluster.change(second, idle_ns=0)
    assert not cluster.decide().idle
