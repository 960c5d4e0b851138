"""`python -m tests.faults.hurried CONDITIONS ARGUMENTS...` is the agent under the soak's conditions, with its
waits cut short."""

import sys
from pathlib import Path

from fairslice import cli
from fairslice.core.allocation import owners
from fairslice.core.elastic import lending
from fairslice.kube import informer, pods
from fairslice.node.devices import inventory, sampler_supervisor
from fairslice.node.elastic import manager
from fairslice.node.frontends.device_plugin import conflicts, reconciler
from fairslice.node.frontends.dra import frontend as dra
from fairslice.node.frontends.dra import publisher
from fairslice.node.frontends.dra import tenants as claim_tenants
from fairslice.node.monitors import gpu_faults
from fairslice.node.state import clock, disk
from fairslice.node.tenants import table, usage_collector
from hack.soak.agent import Conditions
from tests.faults import UNCLAIMED_S
from tests.faults.uptime import Uptime

inventory.SAMPLE_INTERVAL_S, inventory.SILENT_NS = 0.1, 10**9
sampler_supervisor.FIRST_RETRY_S, sampler_supervisor.LONGEST_RETRY_S = 0.1, 0.3
gpu_faults.PATIENCE_S, gpu_faults.SILENT_S = {}, 0.9
reconciler.RELAXED_S, reconciler.LINGER_S, owners.UNCLAIMED_S = 0.2, 0.1, UNCLAIMED_S
usage_collector.FLUSH_INTERVAL_S = table.REPAIR_INTERVAL_S = 0.5
disk.RETRY_S, conflicts.HURRIED_S = 0.1, 0.1
manager.INTERVAL_S, lending.GRACE_S = 0.1, 0.5
dra.INTERVAL_S = publisher.INTERVAL_S = 0.2
claim_tenants.LINGER_S = 1
informer.FIRST_RETRY_S, informer.LONGEST_RETRY_S, pods.WRITE_INTERVAL_S = 0.1, 0.3, 0.01

conditions = Path(sys.argv.pop(1))
Conditions(conditions).impose(conditions.with_name("state"))
clock._uptime_s = Uptime(conditions.with_name("uptime")).now_s
cli.main()
