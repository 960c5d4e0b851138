from fairslice.core.allocation.slices import slice_ids
from fairslice.core.allocation.standalone import place
from fairslice.core.devices.gpus import Gpu
from fairslice.core.requests.request import TimeRequest
from fairslice.core.shares import Share
from fairslice.core.units import GIB
from tests.tenants import tenant_of_slices


def test_a_command_that_states_no_share_goes_where_its_default_share_is_free():
    cards = [Gpu(uuid, index, index, "T4", 16 * GIB) for index, uuid in enumerate("ab")]
    tenants = [
        tenant_of_slices(uuid, 1, 0, tuple(slice_ids(uuid, count)), 0.25, Share.of_time(share))
        for uuid, count, share in (("a", 32, 1), ("b", 16, 0.1))
    ]
    grants, share = place(4 * GIB, TimeRequest(), [cards], tenants, {})
    assert (grants, share.guarantee) == ([("b", 4 * GIB)], 0.25)
