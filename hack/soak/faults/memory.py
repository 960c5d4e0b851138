"""Swaps and resizes, in the midst of which the other faults strike."""

import select

from fairslice.core.units import SLICE_BYTES
from hack.harness.standalone import Program
from hack.soak.faults.fault import Course, fault
from hack.soak.promises import BrokenPromiseError, Judge
from hack.soak.world import BORROWED_MIB, GROWER_SLICES, GROWN_SLICES, LENDING, World


def _answer(judge: Judge, program: Program, what: str) -> object:
    assert program.stdout
    fd = program.stdout.fileno()
    judge.wait(what, lambda: select.select([fd], [], [], 0)[0])
    return program.hear()


@fault("borrowers", lasting=True)
def borrowers_swap(world: World, judge: Judge) -> Course:
    held_bytes = {each.pid: each.memory_bytes for each in world.machine.snapshot(LENDING).processes}
    sleeper = min((pod.programs[0] for pod in world.borrowers), key=lambda each: held_bytes.get(each.pid, 0))
    sleeper.tell(f"(gpu.blocks or gpu.take({BORROWED_MIB})) and gpu.work(0) and gpu.intact()")
    yield
    if (answer := _answer(judge, sleeper, "a borrower woke")) is not True:
        raise BrokenPromiseError(f"a borrower that was to wake whole answered {answer}")


@fault("grower", needs="api", lasting=True)
def container_resized(world: World, judge: Judge) -> Course:
    (grower,) = world.grower.programs

    def see_size(slice_count: int) -> None:
        def has_it() -> bool:
            grower.tell("gpu.memory()[1]")
            return bool(grower.hear() == slice_count * SLICE_BYTES)

        judge.wait(f"the container had {slice_count} slices", has_it)

    world.resize(GROWN_SLICES)
    yield
    see_size(GROWN_SLICES)
    grower.tell(f"[gpu.take({GROWER_SLICES * 256}), gpu.intact(), gpu.drop()][:2]")
    if (answer := _answer(judge, grower, "it used its growth")) != [True, True]:
        raise BrokenPromiseError(f"a container that was to use its growth answered {answer}")
    world.resize(GROWER_SLICES)
    see_size(GROWER_SLICES)
