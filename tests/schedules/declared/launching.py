"""Launches a declared kernel straight on an OpenCL driver, with a buffer for each operand.

A buffer ends where its operand does, so Oclgrind sees any access beyond it. Before the operand
lie bytes that are NaN if they are read, and that must stay as they are.
"""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

from flashmem_tvm.codegen.opencl import prelude
from flashmem_tvm.codegen.targets import TARGETS
from flashmem_tvm.ir.encodings import TEXEL_BYTES
from flashmem_tvm.ir.kernel import INTEGER_PAGE_WIDTH_TEXELS
from flashmem_tvm.schedules.declared import write_declared
from tests.vulkan import launching as vulkan
from tests.vulkan.mode import ON_VULKAN

GPU = TARGETS["gpu"]
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)

LEAD_BYTES, FILLER = 48, 0xFF
DEVICE_GPU, DEVICE_ANY, DEVICE_NAME, BUILD_LOG = 4, 0xFFFFFFFF, 0x102B, 0x1183
READ_WRITE, READ_ONLY, COPIED = 1, 4, 32
RGBA, UINT32, IMAGE_2D = 0x10B5, 0x10DC, 0x10F1


def size(value):
    return c_size_t(value)


def address(array):
    return c_void_p(array.ctypes.data)


class Driver:
    """The first GPU, or failing that the first device."""

    def __init__(self):
        ctypes.CDLL("libOpenCL.so.1", ctypes.RTLD_GLOBAL)
        self.api = ctypes.CDLL(None)  # in which Oclgrind's functions come first, if it is there
        platforms, count, self.device = (c_void_p * 8)(), c_int(), c_void_p()
        self.call("GetPlatformIDs", 8, platforms, byref(count))
        assert any(
            self.api.clGetDeviceIDs(c_void_p(each), c_uint64(kind), 1, byref(self.device), None)
            == 0
            for kind in (DEVICE_GPU, DEVICE_ANY)
            for each in platforms[: count.value]
        )
        self.name = self.text("GetDeviceInfo", self.device, DEVICE_NAME)
        self.context = self.create("Context", None, 1, byref(self.device), None, None)
        self.queue = self.create("CommandQueue", self.context, self.device, c_uint64(0))
        self.kernel = functools.cache(self.build)

    def call(self, name, *arguments):
        assert (status := getattr(self.api, f"cl{name}")(*arguments)) == 0, (name, status)

    def text(self, name, *arguments):
        found = ctypes.create_string_buffer(1 << 16)
        self.call(name, *arguments, size(len(found)), found, None)
        return found.value.decode()

    def create(self, name, *arguments):
        function, status = getattr(self.api, f"clCreate{name}"), c_int()
        function.restype = c_void_p
        handle = c_void_p(function(*arguments, byref(status)))
        assert status.value == 0, (name, status)
        return handle

    def build(self, name, source):
        text = c_char_p(source.encode())
        program = self.create("ProgramWithSource", self.context, 1, byref(text), None)
        status = self.api.clBuildProgram(program, 0, None, b"-cl-std=CL1.2", None, None)
        assert status == 0, self.text("GetProgramBuildInfo", program, self.device, BUILD_LOG)
        return self.create("Kernel", program, name.encode())

    def buffer(self, data):
        flags = c_uint64(READ_WRITE | COPIED)
        return self.create("Buffer", self.context, flags, size(data.size), address(data))

    def image(self, data):
        row_bytes = INTEGER_PAGE_WIDTH_TEXELS * TEXEL_BYTES
        data = np.pad(data, (0, -data.size % row_bytes), constant_values=FILLER)
        shape = (c_size_t * 9)(IMAGE_2D, INTEGER_PAGE_WIDTH_TEXELS, data.size // row_bytes)
        flags, channels = c_uint64(READ_ONLY | COPIED), (c_int * 2)(RGBA, UINT32)
        return self.create("Image", self.context, flags, channels, shape, address(data))

    def run(self, code, target, arguments, groups):
        kernel = self.kernel(code.name, prelude(target) + code.source)
        for number, each in enumerate(arguments):
            self.call("SetKernelArg", kernel, number, size(ctypes.sizeof(each)), byref(each))
        items = byref(size(max(groups, 1) * code.group_size)), byref(size(code.group_size))
        self.call("EnqueueNDRangeKernel", self.queue, kernel, 1, None, *items, 0, None, None)

    def read(self, buffer, data):
        place = size(0), size(data.size), address(data)
        self.call("EnqueueReadBuffer", self.queue, buffer, 1, *place, 0, None, None)


driver = functools.cache(Driver)


def launch(kernel, target, operands, **sizes):
    """Arrays that the kernel writes are changed in place. One of two axes gives its stride."""
    written = write_declared(kernel, target)
    assert written.code.group_size <= target.max_group_size
    strides = {f"{name}_stride": x.shape[1] for name, x in operands.items() if np.ndim(x) == 2}
    sizes, arrays = strides | sizes, [operands[each.name] for each in written.memories]
    lead = np.full(LEAD_BYTES, FILLER, np.uint8)
    contents = [np.concatenate([lead, np.frombuffer(x.tobytes(), np.uint8)]) for x in arrays]
    numbers, groups = (
        [int(sizes[name]) for name in written.sizes],
        int(written.recipe.groups(sizes)),
    )
    if ON_VULKAN:
        vulkan.run(written, contents, LEAD_BYTES, numbers, groups)
    else:
        run_on_opencl(written, target, contents, numbers, groups)
    for memory, data, x in zip(written.memories, contents, arrays, strict=True):
        if memory.is_written:
            assert (data[:LEAD_BYTES] == FILLER).all()
            x[...] = data[LEAD_BYTES:].view(x.dtype).reshape(x.shape)


def run_on_opencl(written, target, contents, sizes, groups):
    device = driver()
    handles = [
        (device.image if memory.is_texture else device.buffer)(data)
        for memory, data in zip(written.memories, contents, strict=True)
    ]
    offsets = [LEAD_BYTES // each.unit_bytes for each in written.memories]
    device.run(written.code, target, [*handles, *map(c_int, (*offsets, *sizes))], groups)
    for memory, handle, data in zip(written.memories, handles, contents, strict=True):
        if memory.is_written:
            device.read(handle, data)
        device.call("ReleaseMemObject", handle)


def blank(*shape):
    return np.full(shape, np.nan, np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def with_gaps(rows):
    """The rows at a stride that is wider than they are."""
    return np.pad(np.float32(rows), ((0, 0), (0, 4 + -rows.shape[1] % 4)), constant_values=np.nan)


def assert_close(found, expected, tolerance=1e-5):
    """Where NaN is expected, nothing was to be stored."""
    limit = tolerance * np.nanmax(np.abs(expected), initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=limit)
