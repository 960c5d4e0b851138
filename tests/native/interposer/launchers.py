"""Every call that puts work on the multiprocessors, by its exported symbol, with arguments worth about 1 ms.

cuda-bindings builds the structures; the calls go through ctypes, which can name each ABI and each twin.
"""

import ctypes
from ctypes import c_size_t, c_uint64, c_void_p

from cuda.bindings import driver as cu

from tests.native.interposer.allocators import array_shape, captured
from tests.native.simgpu.client import MS, kernel, ok, spin

SIZE_BYTES = 2**30
ROWS = 2**15  # of as many bytes each
ONE_THREAD = {f"{part}Dim{axis}": 1 for part in ("grid", "block") for axis in "XYZ"}


def address(structure):
    return c_void_p(structure.getPtr())


def filled(structure, **fields):
    for name, value in fields.items():
        setattr(structure, name, value)
    return structure


def device_launch(stream, values):
    """One card's part of a launch on several."""
    fields = {"function": kernel(b"spin"), "hStream": stream, "kernelParams": ctypes.addressof(values)}
    return filled(cu.CUDA_LAUNCH_PARAMS(), **fields, **ONE_THREAD)


class Launchers:
    """Needs a context. `calls` maps each symbol, less any twin's suffix, to its arguments."""

    def __init__(self):
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._stream = ok(cu.cuStreamCreate(0))
        self._kept = []  # what the arguments point to
        self.calls = self._kernels() | self._sets_and_copies()

    def launch(self, symbol):
        arguments = self.calls[symbol.removesuffix("_ptsz").removesuffix("_ptds")]
        assert self._driver[symbol](*arguments) == 0, symbol

    def _pointer(self, structure, **fields):
        self._kept.append(filled(structure, **fields))
        return address(structure)

    def _kernels(self):
        duration_ns = c_uint64(MS)
        self._kept.append(duration_ns)
        function, values = c_void_p(int(kernel(b"spin"))), (c_void_p * 1)(ctypes.addressof(duration_ns))
        assert self._driver.cuFuncSetBlockShape(function, 1, 1, 1) == 0
        assert self._driver.cuParamSetv(function, 0, ctypes.byref(duration_ns), 8) == 0
        assert self._driver.cuParamSetSize(function, 8) == 0
        on_each = self._pointer(device_launch(self._stream, values))
        graph = ok(cu.cuGraphInstantiate(captured(lambda stream: spin(MS // 4, 4, stream))[0], 0))
        return {
            "cuLaunchKernel": (function, 1, 1, 1, 1, 1, 1, 0, None, values, None),
            "cuLaunchCooperativeKernel": (function, 1, 1, 1, 1, 1, 1, 0, None, values),
            "cuLaunchKernelEx": (self._pointer(cu.CUlaunchConfig(), **ONE_THREAD), function, values, None),
            "cuGraphLaunch": (c_void_p(int(graph)), None),
            "cuLaunch": (function,),
            "cuLaunchGrid": (function, 1, 1),
            "cuLaunchGridAsync": (function, 1, 1, None),
            "cuLaunchCooperativeKernelMultiDevice": (on_each, 1, 0),
        }

    def _sets_and_copies(self):
        to, source = (c_uint64(int(ok(cu.cuMemAlloc(SIZE_BYTES)))) for _ in range(2))
        array = c_void_p(int(ok(cu.cuArray3DCreate(array_shape(SIZE_BYTES)))))
        size, rows, zero, one = map(c_size_t, (SIZE_BYTES, ROWS, 0, 1))
        context, stream = ok(cu.cuCtxGetCurrent()), c_void_p(int(self._stream))
        ends = {
            "dstDevice": to.value,
            "dstMemoryType": cu.CUmemorytype.CU_MEMORYTYPE_DEVICE,
            "srcDevice": source.value,
            "srcMemoryType": cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED,
            "WidthInBytes": ROWS,
            "Height": ROWS,
        }
        flat = self._pointer(cu.CUDA_MEMCPY2D(), **ends)
        solid = self._pointer(cu.CUDA_MEMCPY3D(), Depth=1, **ends)
        peer = self._pointer(cu.CUDA_MEMCPY3D_PEER(), Depth=1, srcContext=context, dstContext=context, **ends)
        options, box = self._pointer(cu.CUmemcpyAttributes()), cu.CUDA_MEMCPY3D_BATCH_OP()
        filled(box.extent, width=ROWS, height=ROWS, depth=1)
        for operand, pointer in [(box.dst, to), (box.src, source)]:
            operand.type, operand.op.ptr.ptr = (
                cu.CUmemcpy3DOperandType.CU_MEMCPY_OPERAND_TYPE_POINTER,
                pointer.value,
            )
        boxes = self._pointer(box)
        batch = (*map(ctypes.byref, (to, source, size)), one, options, ctypes.byref(zero), one)

        in_both_manners = {
            ("cuMemcpy", "cuMemcpyAsync"): (to, source, size),
            ("cuMemcpyDtoD_v2", "cuMemcpyDtoDAsync_v2"): (to, source, size),
            ("cuMemcpyPeer", "cuMemcpyPeerAsync"): (
                to,
                c_void_p(int(context)),
                source,
                c_void_p(int(context)),
                size,
            ),
            ("cuMemcpy2D_v2", "cuMemcpy2DAsync_v2"): (flat,),
            ("cuMemcpy3D_v2", "cuMemcpy3DAsync_v2"): (solid,),
            ("cuMemcpy3DPeer", "cuMemcpy3DPeerAsync"): (peer,),
        }
        for bits in (8, 16, 32):
            count, width = c_size_t(SIZE_BYTES * 8 // bits), c_size_t(ROWS * 8 // bits)
            in_both_manners[f"cuMemsetD{bits}_v2", f"cuMemsetD{bits}Async"] = (to, 0, count)
            in_both_manners[f"cuMemsetD2D{bits}_v2", f"cuMemsetD2D{bits}Async"] = (to, rows, 0, width, rows)
        return {
            **{blocking: arguments for (blocking, _), arguments in in_both_manners.items()},
            **{streamed: (*arguments, None) for (_, streamed), arguments in in_both_manners.items()},
            "cuMemcpy2DUnaligned_v2": (flat,),
            "cuMemcpyDtoA_v2": (array, zero, source, size),
            "cuMemcpyAtoD_v2": (to, array, zero, size),
            "cuMemcpyAtoA_v2": (array, zero, array, zero, size),
            "cuMemcpyBatchAsync": (*batch, None, stream),
            "cuMemcpyBatchAsync_v2": (*batch, stream),
            "cuMemcpyWithAttributesAsync": (to, source, size, options, stream),
            "cuMemcpy3DBatchAsync": (one, boxes, None, zero, stream),
            "cuMemcpy3DBatchAsync_v2": (one, boxes, zero, stream),
            "cuMemcpy3DWithAttributesAsync": (boxes, zero, stream),
        }
