"""The simulated MPS control daemon, driven as an administrator would."""

import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path


class Control:
    def __init__(self, machine, pipes):
        self.program = machine.root / "bin/nvidia-cuda-mps-control"
        self.environment = {"CUDA_MPS_PIPE_DIRECTORY": str(pipes)}

    def run(self, command):
        return subprocess.run(
            self.program, input=command, env=self.environment, capture_output=True, text=True
        )

    def ask(self, command):
        result = self.run(command)
        assert result.returncode == 0, result
        return result.stdout.strip()


@contextmanager
def daemon_on(machine, **environment):
    with tempfile.TemporaryDirectory() as pipes:  # a socket's path must be short
        control = Control(machine, pipes)
        with subprocess.Popen([control.program, "-f"], env=control.environment | environment) as process:
            try:
                while not Path(pipes, "nvidia-cuda-mps-control.pid").exists():
                    assert process.poll() is None
                    time.sleep(0.005)
                yield control
            finally:
                process.kill()
