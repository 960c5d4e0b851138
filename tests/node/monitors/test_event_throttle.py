from types import SimpleNamespace

from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import WarningEvent
from fairslice.node.monitors.event_throttle import REPEAT_EVICTION_S, EventThrottle, Trouble


def test_a_trouble_is_told_once_it_has_lasted_and_on_its_return_only_after_the_quiet():
    told_s = []
    herald = EventThrottle(SimpleNamespace(warn=lambda *_: told_s.append(now_s)))
    trouble = Trouble(None, WarningEvent("Hot", "it is hot"), patience_s=3, quiet_s=20)
    for now_s in range(100):
        herald.follow({"hot": trouble} if now_s not in (2, 10) and now_s < 90 else {}, now_s)
    assert told_s == [6, 26]
    assert not herald.is_waiting


def test_an_eviction_is_told_and_asked_for_again_at_intervals():
    reasons, evicted_s = [], []
    front = SimpleNamespace(
        warn=lambda _, warning: reasons.append(warning.reason),
        evict=lambda _: evicted_s.append(now_s),
    )
    herald = EventThrottle(front)
    for now_s in range(int(2 * REPEAT_EVICTION_S)):
        herald.follow({}, now_s)
        herald.evict(Owner("ns", "pod", "main"), "it is over its quota", now_s)
    assert (evicted_s, reasons) == ([0, REPEAT_EVICTION_S], ["GPUEviction"] * 2)
