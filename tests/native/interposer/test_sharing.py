"""Memory that is reached from another process or another card stays on the account where it was made."""

from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from tests.native.interposer.rig import ROOM_BYTES, charged_bytes, held_bytes
from tests.native.interposer.test_quota import fill
from tests.native.simgpu.client import CONTEXT_BYTES, ok, open_context
from tests.native.simgpu.test_addresses import export, try_open, use_and_close


def test_memory_opened_by_an_ipc_handle_is_charged_once_and_only_its_creator_is_refunded(admit):
    tenant = admit("--memory 2Gi --gpu 0")
    creator, importer = tenant.first, tenant.process()
    result, address = importer.call(try_open, creator.call(export, 512 * MIB))
    assert result == "SUCCESS"
    assert importer.call(charged_bytes) == 2 * CONTEXT_BYTES + 512 * MIB
    importer.call(use_and_close, address, 512 * MIB)  # which also tries to free it
    assert importer.call(fill) == ROOM_BYTES - CONTEXT_BYTES - 512 * MIB


def free_from_a_peer_and_fill(machine):
    open_context(1)
    contexts = [ok(cu.cuDevicePrimaryCtxRetain(device)) for device in (0, 1)]
    ok(cu.cuCtxEnablePeerAccess(contexts[0], 0))
    far = ok(cu.cuMemAlloc(GIB))
    ok(cu.cuCtxSetCurrent(contexts[0]))
    ok(cu.cuCtxEnablePeerAccess(contexts[1], 0))
    ok(cu.cuMemAlloc(512 * MIB))
    ok(cu.cuMemFree(far))
    return [fill(device) for device in (0, 1)], [held_bytes(machine, gpu) for gpu in (0, 1)]


def test_peers_keep_a_quota_each_and_a_free_refunds_the_card_that_held_the_block(admit):
    taken, held = admit("--memory 2Gi --gpu 0,1").run(free_from_a_peer_and_fill)
    assert (taken, held) == ([ROOM_BYTES - 512 * MIB, ROOM_BYTES], [2 * GIB] * 2)
