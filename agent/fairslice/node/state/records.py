"""What the agent stores. A later release may add fields that have defaults, since an earlier one ignores
them; any other change takes a new version."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, SerializerFunctionWrapHandler, TypeAdapter, field_serializer, field_validator

from fairslice.core.accounting.bills import Entry, Payer
from fairslice.core.accounting.meter import Total
from fairslice.core.accounting.summary import UnbilledUsage
from fairslice.core.allocation.slices import grants_of
from fairslice.core.devices.gpus import Instance, Sharing
from fairslice.core.devices.health import Fault
from fairslice.core.devices.links import NO_LINKS, Links
from fairslice.core.devices.maintenance import Maintenance
from fairslice.core.elastic.eligibility import SwapSpeed
from fairslice.core.tenants.tenant import Tenant
from fairslice.node.state.clock import Clock

_IDS, _ENTRIES, _DETAILS = (
    TypeAdapter(list[str]),
    TypeAdapter(list[Entry]),
    TypeAdapter(list[tuple[str, str]]),
)


class Record(BaseModel):
    FILE: ClassVar[str]
    version: Literal[1]


class TenantRecord(Record):
    """Where a tenant's slices say what it was granted, `granted_bytes` is stored as null."""

    FILE = "record.json"
    tenant: Tenant

    @field_validator("tenant", mode="before")
    @classmethod
    def _add_grants(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("granted_bytes") is None:
            return fields | {"granted_bytes": grants_of(_IDS.validate_python(fields.get("slices")))}
        return fields

    @field_serializer("tenant", mode="wrap")
    def _leave_out_grants(self, tenant: Tenant, serialize: SerializerFunctionWrapHandler) -> Any:
        implied = tenant.granted_bytes == grants_of(tenant.slices)
        return serialize(tenant) | ({"granted_bytes": None} if implied else {})


class KnownGpu(BaseModel):
    uuid: str
    index: int
    minor: int
    model: str
    usable_bytes: int
    instance: Instance | None = None
    sharing: Sharing = "turns"
    integrated: bool = False
    links: Links = NO_LINKS


class GpuRecord(Record):
    FILE = "gpus.json"
    # These two hold for one boot. They stand in for the driver while it does not answer.
    boot_id: str
    cards: list[KnownGpu] = []
    indexes: dict[str, int] = {}  # by UUID, of skipped cards too

    faults: dict[str, Fault] = {}
    maintenance: Maintenance = Maintenance()


class SelfTestResult(BaseModel):
    driver_version: str
    problem: str = ""  # why the card lends no more
    speed: SwapSpeed = SwapSpeed()


class LoanRecord(Record):
    FILE = "loans.json"
    gpus: dict[str, SelfTestResult] = {}


class MpsRecord(Record):
    FILE = "mps.json"
    driver_root: Path | None
    gpus: dict[str, bool]  # each that has ever had a daemon, and whether it should now
    driver_links: Path | None = (
        None  # if they lead to the node's driver from the daemons' pod, they count first
    )


class UsageRecord(Record):
    """Each payer's model and workload are stored apart, in `details`, which the first release ignores."""

    FILE = "usage.json"
    totals: list[Total]
    arrears: UnbilledUsage = UnbilledUsage()
    clock: Clock | None = None

    @field_validator("arrears", mode="before")
    @classmethod
    def _add_details(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and "details" in fields):
            return fields
        pairs = zip(
            _ENTRIES.validate_python(fields.get("entries")),
            _DETAILS.validate_python(fields["details"]),
            strict=True,
        )
        return fields | {
            "entries": [entry._replace(payer=Payer(*entry.payer[:2], *detail)) for entry, detail in pairs]
        }

    @field_serializer("arrears")
    def _set_details_apart(self, arrears: UnbilledUsage) -> dict[str, Any]:
        return vars(arrears) | {
            "entries": [(payer[:2], *rest) for payer, *rest in arrears.entries],
            "details": [each.payer[2:] for each in arrears.entries],
        }
