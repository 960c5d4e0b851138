import functools
import subprocess
from pathlib import Path

import pytest

import hatch_build
from fairslice.core.units import GIB
from fairslice.sim.machine import Card
from hack.harness.standalone import Node
from tests.native.interposer.rig import Tenant

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(scope="package")
def host(tmp_path_factory):
    """A node with cards of 16 and 24 GiB. It is not the shared one, since a tenant stays on it throughout."""
    with Node(tmp_path_factory.mktemp("host"), [Card(16 * GIB), Card(24 * GIB)]) as node:
        node.start_agent()
        yield node


@pytest.fixture(scope="package")
def tenant(host):
    """A tenant with 2 GiB of the first card. Between tests it has no process on the GPU."""
    tenant = Tenant(host, "--memory 2Gi --gpu 0 --name resident")
    yield tenant
    tenant.end()


@pytest.fixture
def admit(host):
    """Makes tenants that end with the test."""
    tenants = []

    def admit(flags, on=host):
        tenants.append(Tenant(on, flags))
        return tenants[-1]

    yield admit
    for each in tenants:
        each.end()
    host.end_programs()


@pytest.fixture(params=["0", "1"], ids=["legacy", "per-thread"])
def stream_mode(request):
    return {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": request.param}


@pytest.fixture(scope="package")
def build(tmp_path_factory):
    """Compiles one of the C programs beside the tests, and gives its path."""

    @functools.cache
    def build(name, *flags):
        output = tmp_path_factory.mktemp("built") / (f"{name}.so" if "-shared" in flags else name)
        command = [*hatch_build.compiler(), "-fvisibility=default", *hatch_build.nvidia_includes()]
        subprocess.run([*command, PROGRAMS / f"{name}.c", *flags, "-ldl", "-o", output], check=True)
        return str(output)

    return build
