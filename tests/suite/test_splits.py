import pytest

from tests.splits import assert_split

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
