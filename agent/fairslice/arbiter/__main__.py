"""Started by the agent as `python -m fairslice.arbiter POLICY_JSON`, with the control socket as stdin."""

import json
import resource
import socket
import sys

from fairslice.arbiter.server import Arbiter
from fairslice.core.arbitration.turns import ArbiterSettings
from fairslice.service.logs import log_as

log_as("arbiter")

# Each tenant process takes two descriptors.
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

control = socket.socket(fileno=sys.stdin.fileno())
control.setblocking(True)
Arbiter(control, ArbiterSettings(**json.loads(sys.argv[1]))).run()
