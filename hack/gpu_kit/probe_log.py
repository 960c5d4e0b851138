"""Keeps the whole story of a probe that crashes or hangs, of which the doctor tells only the last lines."""

import faulthandler
import os
import pkgutil
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairslice.doctor.gpu.probe import Steps

WARNING_S = 0.5  # how long before the step's end a probe that still lives writes its stacks


def probe(steps: str, values: Sequence[Any], folder: str, deadline_s: float) -> Steps:
    with Path(folder, f"probe-{os.getpid()}.log").open("a", buffering=1) as log:
        faulthandler.enable(log)
        # Its thread does not need Python's lock, which a call that hangs in the driver may hold.
        faulthandler.dump_traceback_later(max(0.01, deadline_s - WARNING_S - time.monotonic()), file=log)
        try:
            yield from pkgutil.resolve_name(steps)(*values)
        except Exception:
            traceback.print_exc(file=log)
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
