"""Tenants as the device plugin makes them."""

from fairslice.core.allocation.slices import grants_of
from fairslice.core.tenants.tenant import Tenant


def tenant_of_slices(name, serial, admitted_s, ids, *rest, **more):
    return Tenant(name, serial, admitted_s, ids, *rest, **{"granted_bytes": grants_of(ids)} | more)
