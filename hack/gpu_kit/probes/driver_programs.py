"""Programs on the driver API, each with one habit of real ones. They run on the simulated GPU too."""

import time
from ctypes import c_void_p

from fairslice.core.units import MS, SECOND, US
from fairslice.doctor.gpu import cuda
from hack.gpu_kit.probes.kernels import Kernels, empty_kernels
from hack.gpu_kit.probes.pace import Unit


def launch_bound() -> Unit:
    """Like an eager model, whose kernels are shorter than their launches."""
    return _launches(Kernels())


def side_stream() -> Unit:
    """The same, while a kernel waits on another stream, as one of NCCL's does."""
    gpu = Kernels()
    gpu.wait(gpu.new_stream(), 60 * SECOND)
    return _launches(gpu)


def _launches(gpu: Kernels) -> Unit:
    launch = gpu.launcher(gpu.empty, gpu.stream)

    def unit() -> None:
        for _ in range(1000):
            launch()
        gpu.finish()

    return unit


def autotuner() -> Unit:
    """Like XLA's, which holds the stream until the work to be timed is queued behind it."""
    gpu = Kernels()
    begin, end = gpu.new_event(), gpu.new_event()

    def unit() -> None:
        gpu.wait(gpu.stream, 500 * MS)
        gpu.record(begin)
        for _ in range(20):
            gpu.launch(500 * US, gpu.stream)
        gpu.record(end)
        gpu.release()
        gpu.finish()

    return unit


def warm_up() -> Unit:
    """Launches kernels that have never run, so that the driver loads each."""
    gpu, (image, names) = Kernels(), empty_kernels(20)

    def unit() -> None:
        for kernel in unloaded_kernels(gpu, image, names):
            gpu.launcher(kernel, gpu.stream)()
        gpu.finish()

    return unit


def unloaded_kernels(gpu: Kernels, image: bytes, names: list[bytes]) -> list[c_void_p]:
    """A library's kernel loads at its first launch. A driver older than CUDA 12 has only modules."""
    if hasattr(gpu.library, "cuLibraryLoadData"):
        library = cuda.create(gpu, "cuLibraryLoadData", image, None, None, 0, None, None, 0)
        return [cuda.create(gpu, "cuLibraryGetKernel", library, name) for name in names]
    module = cuda.create(gpu, "cuModuleLoadData", image)
    return [cuda.create(gpu, "cuModuleGetFunction", module, name) for name in names]


def trainer() -> Unit:
    return _spins(20, 500 * US)


def server() -> Unit:
    return _spins(10, 100 * US)


def decoder() -> Unit:
    """Short kernels, and a pause after each token."""
    token = _spins(100, 30 * US)

    def unit() -> None:
        token()
        time.sleep(0.002)

    return unit


def long_kernels() -> Unit:
    return _spins(2, 20 * MS)


def _spins(count: int, kernel_ns: int) -> Unit:
    gpu = Kernels()

    def unit() -> None:
        for _ in range(count):
            gpu.launch(kernel_ns, gpu.stream)
        gpu.finish()

    return unit
