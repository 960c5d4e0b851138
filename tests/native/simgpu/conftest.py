import pytest

from fairslice.core.units import GIB
from fairslice.sim.machine import Card, Machine
from tests.native.simgpu.children import Child


@pytest.fixture
def machine(tmp_path):
    return Machine.create(tmp_path / "machine", [Card(16 * GIB), Card(24 * GIB, name="Larger", minor=5)])


@pytest.fixture
def start(machine):
    """Starts children on the machine, and kills them when the test ends."""
    children = []

    def start(on=machine, **options):
        children.append(Child(on, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture(params=[False, True], ids=["legacy", "per-thread"])
def per_thread(request):
    return request.param
