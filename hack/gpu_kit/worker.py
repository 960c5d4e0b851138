"""The process that runs one step. It appends each finding to a file, as a line of JSON."""

import dataclasses
import json
import sys
from pathlib import Path

from fairslice.core.errors import InputError
from fairslice.doctor.gpu import agent_log
from fairslice.doctor.gpu.probe import ProbeError
from fairslice.doctor.report import Finding, Verdict
from fairslice.gpu.driver_files import DriverError
from hack.gpu_kit.harness import KitHarness, Settings, UnavailableError
from hack.gpu_kit.steps import STEPS

RESULTS = "results.jsonl"
MISTAKE = 2


def main(name: str, folder: Path, deadline_s: float, settings: Settings) -> None:
    def write(finding: Finding) -> None:
        with (folder / RESULTS).open("a") as results:
            results.write(json.dumps(dataclasses.asdict(finding)) + "\n")

    try:
        with KitHarness(folder, settings, deadline_s) as harness:
            for finding in STEPS[name].check(harness):
                write(finding)
            if trouble := agent_log.judge(harness.new_log_lines(), name):
                write(trouble)
    except UnavailableError as reason:
        write(Finding(name, Verdict.SKIP, str(reason)))
    except ProbeError as error:
        write(Finding(name, Verdict.FAIL, f"The step could not finish: {error}"))
    except InputError as error:
        cause = " ".join(str(error).split())
        if isinstance(error, DriverError):  # its cure names an option of the agent's
            cause = f"{cause.partition('. Install')[0]}. Use a machine with a card, or add --simulate"
        print(cause, file=sys.stderr)
        sys.exit(MISTAKE)


if __name__ == "__main__":
    step, path, deadline, fields = json.loads(sys.argv[1])
    main(step, Path(path), deadline, Settings(**fields))
