import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairslice.core.allocation.slices import check, choose, count_by_gpu, slice_ids
from fairslice.core.errors import InputError

CAPACITY = {"A": 4, "B": 6, "C": 4}
ALL = [each for gpu, count in CAPACITY.items() for each in slice_ids(gpu, count)]


def test_the_fullest_gpu_with_room_is_chosen():
    assert count_by_gpu(choose([each for each in ALL if each != "C::0"], [], 3, CAPACITY)) == {"C": 3}


def test_an_init_containers_slices_pin_the_gpu():
    assert choose(ALL, ["B::5"], 2, CAPACITY) == ["B::5", "B::0"]


def test_a_large_request_takes_whole_gpus_of_any_sizes():
    assert sorted(count_by_gpu(choose(ALL, [], 10, CAPACITY)).values()) == [4, 6]


def test_a_request_that_fits_only_in_pieces_is_refused_with_the_largest_piece():
    with pytest.raises(InputError, match="largest free piece on one GPU is 6"):
        choose(ALL, [], 7, CAPACITY)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (["A::0", "B::0"], "lie on 2 GPUs"),
        (["A::4"], "not a slice"),
        (["D::0"], "not a slice"),
        (["A::01"], "not a slice"),
        (["A::0", "A::0"], "twice"),
        ([], "empty"),
    ],
)
def test_ids_that_are_not_one_gpus_are_refused(ids, cause):
    with pytest.raises(InputError, match=cause):
        check(ids, CAPACITY)


@given(st.sets(st.sampled_from(ALL), max_size=6), st.integers(1, 14))
def test_whatever_is_chosen_is_free_and_would_be_accepted(taken, count):
    free = [each for each in ALL if each not in taken]
    try:
        chosen = choose(free, [], count, CAPACITY)
    except InputError:
        assert max(count_by_gpu(free).values()) < count
    else:
        assert len(chosen) == count
        assert set(chosen) <= set(free)
        check(chosen, CAPACITY)
