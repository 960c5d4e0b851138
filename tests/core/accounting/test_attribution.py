"""Charged time against busy time, and against entitled time."""

import random

import pytest

from fairslice.core.accounting.attribution import NVML_LAG_S, Attribution
from fairslice.core.accounting.fairness import Fairness
from fairslice.core.accounting.meter import UsageAccount
from fairslice.core.units import SECOND


def attribute(busy_s, charged_s, running_s=()):
    """Takes the figures of each second, and then rests. Returns unattributed and idle seconds."""
    attribution, busy_ns = Attribution(), 0
    for second in range(max(len(busy_s), len(charged_s)) + 5):
        busy, charged, running = (
            round(each[second] * SECOND) if second < len(each) else 0
            for each in (busy_s, charged_s, running_s)
        )
        busy_ns += busy
        attribution.update(busy_ns, charged, running, second)
    return attribution.unattributed_ns / SECOND, attribution.charged_idle_ns / SECOND


def test_time_that_nvml_shows_late_is_neither_unattributed_nor_idle():
    assert attribute([0, 0, 1, 1, 0, 0, 1], [1, 1, 0, 0, 1]) == (0, 0)


def test_a_long_kernel_that_is_charged_when_it_ends_is_not_unattributed():
    assert attribute([1] * 10, [0] * 9 + [10], running_s=range(1, 10)) == (0, 0)


def test_earlier_charges_for_idle_time_hide_no_more_of_a_strays_time_than_nvmls_lag():
    assert attribute([0.25] * 100 + [1] * 50, [1] * 100) == (50 - NVML_LAG_S, 75 - NVML_LAG_S)


def test_the_noise_of_nvmls_samples_stays_under_one_percent():
    noise = random.Random(1)
    busy_s = [0.5 + noise.uniform(-0.25, 0.25) for _ in range(3600)]
    unattributed_s, idle_s = attribute(busy_s, [0.5] * 3600)
    assert 1800 + unattributed_s - idle_s == pytest.approx(sum(busy_s))
    assert max(unattributed_s, idle_s) < 0.01 * 3600


def account(pod, gpu="g"):
    return UsageAccount("ns", pod, "main", "default", gpu)


def test_jains_index_is_of_what_each_received_against_its_due_and_leaves_out_the_idle():
    fairness = Fairness()
    fair = {
        account("small"): (SECOND, SECOND),
        account("large"): (9 * SECOND,) * 2,
        account("idle"): (0, 1000),
    }
    starved = {account(pod, "h"): (4 * SECOND * (pod == "a"), SECOND) for pod in "abcd"}
    fairness.update(fair | starved, 10)
    assert fairness.indexes() == {"g": 1, "h": 0.25}


def test_unfairness_fades_and_ends_with_its_container():
    fairness = Fairness()
    fairness.update({account("a"): (30 * SECOND, 15 * SECOND), account("b"): (0, 15 * SECOND)}, 30)
    assert fairness.ratios() == {account("a"): 2, account("b"): 0}
    for _ in range(12):
        fairness.update({account("a"): (5 * SECOND, 5 * SECOND)}, 10)
    assert fairness.ratios() == {account("a"): pytest.approx(1, abs=0.02)}
