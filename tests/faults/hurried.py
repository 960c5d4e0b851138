"""`python -m tests.faults.hurried CONDITIONS ARGUMENTS...` is the agent under the soak's conditions, with its
waits cut short."""

import sys
from pathlib import Path

from fairslice import cli
from fairslice.core import owners
from fairslice.kube import mirror, pods
from fairslice.node import alarms, clock, disk, driver, inventory, reconciler, registry, rivals
from hack.soak.agent import Conditions
from tests.faults import UNCLAIMED_S
from tests.faults.uptime import Uptime

inventory.SAMPLE_INTERVAL_S, inventory.SILENT_NS = 0.1, 10**9
driver.FIRST_RETRY_S, driver.LONGEST_RETRY_S = 0.1, 0.3
alarms.PATIENCE_S, alarms.SILENT_S = {}, 0.9
reconciler.RELAXED_S, reconciler.LINGER_S, owners.UNCLAIMED_S = 0.2, 0.1, UNCLAIMED_S
registry.FLUSH_INTERVAL_S, disk.RETRY_S, rivals.HURRIED_S = 0.5, 0.1, 0.1
mirror.FIRST_RETRY_S, mirror.LONGEST_RETRY_S, pods.WRITE_INTERVAL_S = 0.1, 0.3, 0.01

conditions = Path(sys.argv.pop(1))
Conditions(conditions).impose(conditions.with_name("state"))
clock._uptime_s = Uptime(conditions.with_name("uptime")).now_s
cli.main()
