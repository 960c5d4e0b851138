"""Every fault that the soak draws from."""

from hack.soak.faults import gpus, memory, outside, restarts, tenants
from hack.soak.faults.fault import Fault

FAULTS = [
    each
    for module in (restarts, tenants, gpus, outside, memory)
    for each in vars(module).values()
    if isinstance(each, Fault)
]
