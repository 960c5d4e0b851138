"""A front end that has no slice IDs can admit tenants, and nothing beneath it minds."""

import asyncio
from dataclasses import replace

import pytest

from fairslice.core.allocation.slices import count_reserved
from fairslice.core.devices.gpus import Gpu
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Owner
from fairslice.core.units import GIB
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.clock import Clock
from fairslice.node.state.records import TenantRecord, UsageRecord
from fairslice.node.state.store import Store
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector


def test_tenants_with_only_grants_are_stored_counted_and_billed(tmp_path):
    config, store = AgentConfig.model_validate({"version": 1}), Store(tmp_path)
    inventory = Inventory(config, store)
    inventory.cards = {"GPU-a": Gpu("GPU-a", 0, 0, "T4", 16 * GIB)}

    async def play():
        table = TenantTable(store, inventory, Clock.resume(None, store.boot_id), config)
        usage = UsageCollector(table, store, inventory, UsageRecord(version=1, totals=[]), config)
        for name, size_bytes in (("small", 2 * GIB), ("large", 4 * GIB)):
            owner = Owner("team", name, "main", name)
            tenant = table.admit(
                [Grant("GPU-a", size_bytes)], complete=lambda t, o=owner: replace(t, owner=o)
            )
            await table.stored(tenant)
            assert store.read(TenantRecord, store.folder(tenant.name)).tenant == tenant
        tenants = list(table.tenants.values())
        assert [tenant.share.guarantee for tenant in tenants] == [0.125, 0.25]
        assert count_reserved("GPU-a", tenants) == 24
        usage.accounting.update(tenants, inventory.cards.values(), table.clock.now_s() + 100)
        return usage.accounting.bills.owed()

    owed = {(entry[0][:2], entry[1]): entry[2] for entry in asyncio.run(play())}
    assert owed[("team", "default"), "reserved"] == pytest.approx(37.5, rel=0.05)
