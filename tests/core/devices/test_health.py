import pytest

from fairslice.core.devices import plugin_conflicts
from fairslice.core.devices.gpus import Gpu
from fairslice.core.devices.health import FORGIVEN_S, Examination, Fault, Health
from fairslice.core.devices.maintenance import CORDON, RELEASE_DRIVER, Maintenance
from fairslice.core.errors import InputError

VOUCHED, SILENT_ON_RESETS = Examination(vouches=True), Examination()
LOST = Examination("it does not answer")


def seconds_out(health, examination, from_s, most_s=10_000):
    for now_s in range(from_s, from_s + most_s):
        health.observe("gpu", examination, (), now_s)
        if not health.faults:
            return now_s - from_s
    return None


@pytest.mark.parametrize("xid", [13, 31, 43])
def test_a_programs_xid_is_no_fault(xid):
    health = Health(30, {})
    health.observe("gpu", VOUCHED, [xid], 0)
    assert health.faults == {}


@pytest.mark.parametrize("xid", [48, 79, 999])
def test_after_any_other_the_card_returns_only_if_its_driver_vouches_for_it(xid):
    health = Health(30, {})
    health.observe("gpu", SILENT_ON_RESETS, [31, xid], 0)
    assert seconds_out(health, SILENT_ON_RESETS, 1) is None
    assert seconds_out(health, VOUCHED, 20_000) == 30


def test_a_mark_that_has_gone_or_a_service_stands_in_for_the_drivers_word():
    marked, serviced = Health(30, {}), Health(30, {"gpu": Fault("it reported Xid 79", traceless=True)})
    marked.observe("gpu", Examination("memory errors"), [48], 0)
    assert marked.faults["gpu"].cause == "it reported Xid 48"
    serviced.serviced("gpu")
    assert [seconds_out(each, SILENT_ON_RESETS, 1) for each in (marked, serviced)] == [30, 30]


def test_a_card_that_could_not_be_examined_is_neither_taken_out_nor_put_back():
    assert seconds_out(Health(30, {}), Examination(complete=False), 0) == 0
    assert (
        seconds_out(Health(30, {"gpu": Fault("lost")}), Examination(complete=False, vouches=True), 0) is None
    )


def test_a_storm_of_xids_keeps_the_card_out_for_as_long_as_it_lasts():
    health = Health(30, {})
    for now_s in range(600):
        health.observe("gpu", VOUCHED, [62] * (now_s % 20 == 0), now_s)
        assert health.faults


def test_each_relapse_doubles_the_probation_up_to_a_bound_and_a_good_hour_forgives():
    health, now_s, probations_s = Health(30, {}), 0, []
    for well_s in [5] * 8 + [int(FORGIVEN_S)]:
        now_s += well_s
        health.observe("gpu", LOST, (), now_s)
        probations_s.append(seconds_out(health, VOUCHED, now_s + 1))
        now_s += 1 + probations_s[-1]
    assert probations_s == [30, 60, 120, 240, 480, 960, 1920, 1920, 30]


@pytest.mark.parametrize("text", ["1,GPU-ab", " 1 , gpu-AB,", "1\nGPU-ab\n"])
def test_a_cordon_is_read_however_it_is_typed(text):
    assert Maintenance.parse({CORDON: text, RELEASE_DRIVER: "True "}) == Maintenance((1, "GPU-ab"), True)


@pytest.mark.parametrize("annotations", [{CORDON: "true"}, {CORDON: "0-3"}, {RELEASE_DRIVER: "soon"}])
def test_a_bad_annotation_is_named(annotations):
    with pytest.raises(InputError, match=next(iter(annotations))):
        Maintenance.parse(annotations)


UUID = "GPU-0e4aa864-2905-502a-9102-5bc657ce0a8a"


@pytest.mark.parametrize(
    ("device_id", "is_ours"),
    [
        *((each, True) for each in (UUID, f"{UUID}::3", f"{UUID}-3", "nvidia1", "nvidia1/vgpu0")),
        *((each, False) for each in (UUID.replace("0e", "ff"), "nvidia10", "nvidia0", "1")),
    ],
)
def test_another_plugins_device_is_known_for_our_card_by_uuid_or_device_file(device_id, is_ours):
    found = plugin_conflicts.find([Gpu(UUID, 0, 1, "model", 0)], {"nvidia.com/gpu": [device_id]}, {})
    assert (UUID in found) == is_ours
