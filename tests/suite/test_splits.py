import pytest

from tests.splits import assert_limits, assert_settles, assert_split, assert_split_settles, split_faults

SHARES = [0.1, 0.2, 0.4]


def test_the_right_split_passes_by_position_by_name_and_as_counts():
    assert_split([0.14, 0.27, 0.55], SHARES)
    assert_split({"b": 0.7, "a": 0.25, "on another GPU": 1}, {"a": 1, "b": 3})
    assert_split([0.47, 0.45], [0.3, 0.3])
    assert_split([100, 310], [0.2, 0.6], busy=None)


@pytest.mark.parametrize(
    ("received", "fault"),
    [
        pytest.param([4 / 7, 2 / 7, 1 / 7], "received no more than", id="inverted"),
        pytest.param([0.19, 0.15, 0.34], "received no more than", id="partly inverted"),
        pytest.param([1 / 3] * 3, "received no more than", id="even"),
        pytest.param([0.5 / 7, 1 / 7, 2 / 7], "busy for 0.500", id="half idle"),
        pytest.param([0.21, 0.25, 0.54], "tenant 0 has 0.210", id="in order but out of ratio"),
        pytest.param([0, 0, 0], "nothing ran", id="idle"),
        pytest.param([float("nan"), 0.3, 0.6], "nothing ran", id="not measured"),
    ],
)
def test_a_wrong_split_is_rejected(received, fault):
    with pytest.raises(AssertionError, match=fault):
        assert_split(received, SHARES)


def test_shares_that_are_closer_than_the_tolerance_must_still_be_in_order():
    with pytest.raises(AssertionError, match="received no more than"):
        assert_split([0.5, 0.49], [0.48, 0.52])


def test_a_tenant_that_was_not_measured_received_nothing():
    with pytest.raises(AssertionError, match=r"small has 0\.000"):
        assert_split({"large": 0.9}, {"small": 0.1, "large": 0.7})


@pytest.mark.parametrize(("received", "shares"), [([1], [1]), ([0.3, 0.6, 0.1], [1, 2])])
def test_a_comparison_that_could_not_fail_is_a_mistake(received, shares):
    with pytest.raises(ValueError, match="shares"):
        assert_split(received, shares)


def test_limits_that_are_met_pass():
    assert_limits([0.29], [0.3])
    assert_limits({"capped": 0.11, "free": 0.85}, {"capped": 0.1, "free": 1, "frozen": 0})


@pytest.mark.parametrize(
    ("received", "limits", "fault"),
    [
        pytest.param([0.35], [0.3], "has 0.350", id="exceeded"),
        pytest.param([0.2], [0.3], "has 0.200", id="a third lost"),
        pytest.param({}, {"capped": 0.3}, "has 0.000", id="not measured"),
        pytest.param([float("nan")], [0.3], "has nan", id="not a number"),
        pytest.param([0.1, 0.5], [0.1, 1], "busy for 0.600", id="held with no limit"),
    ],
)
def test_a_missed_limit_is_rejected(received, limits, fault):
    with pytest.raises(AssertionError, match=fault):
        assert_limits(received, limits)


def test_a_limit_smaller_than_its_tolerance_is_a_mistake():
    with pytest.raises(ValueError, match="never ran"):
        assert_limits([0], [0.01])


RIGHT, EVEN = [0.14, 0.27, 0.55], [0.33] * 3


def windows(*each):
    remaining = iter(each)
    return lambda _: next(remaining)


def test_windows_may_be_wrong_until_the_split_has_settled():
    assert_split_settles(windows(EVEN, EVEN, RIGHT, RIGHT), SHARES)


def test_one_lucky_window_is_not_enough_and_there_is_no_second_try():
    with pytest.raises(AssertionError, match="received no more than"):
        assert_split_settles(windows(EVEN, RIGHT, EVEN, RIGHT, RIGHT), SHARES)


def test_a_split_that_never_settles_fails_with_its_last_window():
    with pytest.raises(AssertionError, match=r"did not settle.*tenant 0: 0\.330"):
        assert_settles(windows(EVEN), lambda received: split_faults(received, SHARES), 3, timeout_s=0)
