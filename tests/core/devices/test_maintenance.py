import pytest

from fairslice.core.devices.maintenance import UPGRADE_STATE, is_upgrading_driver

PAUSED = {
    "nvidia.com/gpu.deploy.device-plugin": "false",
    "nvidia.com/gpu.deploy.dcgm": "paused-for-driver-upgrade",
}


@pytest.mark.parametrize(
    ("labels", "cordoned", "expected"),
    [
        ({UPGRADE_STATE: "wait-for-jobs-required"}, True, False),
        ({UPGRADE_STATE: "pod-restart-required"}, False, True),
        ({UPGRADE_STATE: "validation-required"}, True, False),
        ({UPGRADE_STATE: "upgrade-failed"}, True, True),
        ({UPGRADE_STATE: "upgrade-failed"}, False, False),
        (PAUSED, True, True),
        (PAUSED, False, False),
        ({}, True, False),
    ],
)
def test_tenants_leave_only_when_the_operator_is_going_to_unload_the_driver(labels, cordoned, expected):
    assert is_upgrading_driver(labels, cordoned) is expected
