"""Heat spreading over a plate, in Numba: `solve SIDE` takes steps, `fill` runs out of memory."""

import sys
from typing import Any

import numpy as np
from numba import cuda

from hack.bench.programs.steps import fill, repeat

TILE, SWEEPS = 16, 50


def relax(old: Any, new: Any) -> None:
    row, column = cuda.grid(2)
    if 0 < row < old.shape[0] - 1 and 0 < column < old.shape[1] - 1:
        new[row, column] = (
            old[row - 1, column] + old[row + 1, column] + old[row, column - 1] + old[row, column + 1]
        ) / 4


def solve(side: int) -> None:
    plate = np.zeros((side, side), np.float32)
    plate[0] = 100
    first, second = cuda.to_device(plate), cuda.to_device(plate)
    kernel = cuda.jit(relax)[(side // TILE,) * 2, (TILE,) * 2]

    def step() -> None:
        for _ in range(SWEEPS):
            kernel(first, second)
            kernel(second, first)
        first.copy_to_host(plate)

    repeat(step)


def fill_memory() -> None:
    fill(lambda: cuda.device_array(16 << 20, np.float32), cuda.cudadrv.driver.CudaAPIError)
    sys.stdin.read()


if __name__ == "__main__":
    if sys.argv[1] == "fill":
        fill_memory()
    else:
        solve(int(sys.argv[2]))
