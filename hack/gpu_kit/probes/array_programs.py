"""JAX and CuPy programs. They know nothing of fairslice."""
# mypy: disable-error-code="import-not-found"

from typing import Any

from hack.gpu_kit.probes.pace import Unit


def jax_products() -> Unit:
    """XLA autotunes each shape of product when it compiles, and JAX takes most of the card when it starts."""
    import jax
    import numpy

    def forward(rows: Any, matrices: list[Any]) -> Any:
        for matrix in matrices:
            rows = jax.numpy.tanh(rows @ matrix)
        return rows

    def random(*shape: int) -> Any:
        values = numpy.random.default_rng(0).standard_normal(shape) / 32
        return jax.device_put(values.astype(numpy.float16))

    rows, matrices, compiled = random(2048, 1024), [random(1024, 4096), random(4096, 1024)], jax.jit(forward)

    def unit() -> object:
        result = rows
        for _ in range(20):
            result = compiled(result, matrices)
        return result.block_until_ready()

    return unit


def cupy_fft() -> Unit:
    import cupy
    import numpy

    image = cupy.asarray(numpy.random.default_rng(0).standard_normal((1024, 1024)).astype(numpy.complex64))

    def unit() -> object:
        result = image
        for _ in range(20):
            result = cupy.fft.ifft2(cupy.fft.fft2(result))
        return result[0, :1].get()

    return unit
