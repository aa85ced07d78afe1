"""A package with a known answer that uses the runtime as a decoder does, and a way to call C."""

import contextlib
import ctypes
import functools
from dataclasses import replace

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.package.file import Writer, row_checksums
from flashmem_tvm.package.program import (
    Argument,
    ArgumentKind,
    Entry,
    Format,
    Kernel,
    Launch,
    Lookup,
    Plan,
    Program,
    SlotClass,
    Tensor,
    Visit,
)
from flashmem_tvm.runtime import native_dir
from tests.runtime.packages import (
    ARENA,
    CHUNK_BYTES,
    KERNELS,
    MODULUS,
    PRELUDE,
    WIDTH,
    Sample,
    number,
    page_of,
)
from tests.vulkan.mode import ON_VULKAN, for_api

VECTOR_BYTES, TEXELS = WIDTH * 4, WIDTH // 4
RESERVED_BYTES = 50_000
ATTACHMENTS = {"words": bytes(range(256)) * 100, "nothing": b"", "note": b"abc"}
# Every bit of a texel matters to the answer, so one that passed through a float would be wrong.
WORDS = f"""
KERNEL words(__global float4* arena, __read_only image2d_t page, int rows) {{
  int i = get_global_id(0);
  uint4 v = convert_uint4(arena[i]);
  for (int row = 0; row < rows; ++row)
    v = (v * 3 + read_imageui(page, nearest, (int2)(i, row)) % {MODULUS}) % {MODULUS};
  arena[i] = convert_float4(v);
}}"""


def write_stepper(
    path, *, layers=6, rows=128, tokens=1, cache_bytes=1 << 20, edit=lambda program: program
):
    """Each entry gives y = x plus a table row for each id, through `layers` integer images.

    The table's rows lie in pages 2 and 0. On its way to the output, y passes through the state's
    buffer 1: "main" overwrites what is there, and "add" adds to it. "half" has half the layers.
    """
    random = np.random.default_rng(0)
    weights = random.integers(0, 1 << 32, (layers, rows, WIDTH), "uint32")
    table = random.integers(0, 256, (2 * rows - 3, WIDTH)).astype("float32")
    weights[2], weights[0, :-3] = np.split(table.view("uint32"), [rows])

    def add(to, to_texel, source, from_texel, keep):
        arguments = (to, number(to_texel), source, number(from_texel))
        return Launch(1, 1, WIDTH, (*arguments, number(TEXELS), number(1), number(keep)))

    def entry(name, keep, depth):
        first, second = (Argument(ArgumentKind.STATE, part) for part in range(2))
        launches = [add(ARENA, 0, ARENA, (1 + token) * TEXELS, 1) for token in range(tokens)]
        launches += (Launch(0, 1, 1, (ARENA, page_of(at), number(rows))) for at in range(depth))
        launches += [add(first, 0, ARENA, 0, 0), add(second, 0, first, 0, keep)]
        # The ids are given the place of x, which a copy of them would spoil.
        ids = Tensor("ids", "int64", (1, tokens), 0, on_host=True)
        return Entry(
            name,
            (1 + tokens) * VECTOR_BYTES,
            (Tensor("x", "float32", (WIDTH,), 0), ids),
            (Tensor("y", "float32", (1, WIDTH), 0),),
            (Lookup(0, 1, VECTOR_BYTES),),
            (),
            tuple(Visit(page, tokens + page, tokens + page) for page in range(depth)),
            (*launches, add(ARENA, 0, second, 0, 0)),
        )

    with path.open("wb") as file:
        writer = Writer(file, CHUNK_BYTES if rows <= 1024 else 512 << 10)
        pages = tuple(writer.add_page(0, matrix.tobytes()) for matrix in weights)
        checksums = row_checksums(table[:7], 0) + row_checksums(table[7:], 7)
        program = Program(
            "test",
            weights.nbytes,
            writer.chunk_bytes,
            cache_bytes + VECTOR_BYTES,
            PRELUDE,
            (for_api(Kernel("words", WORDS, TEXELS, 0)), KERNELS[1]),
            (SlotClass(Format.UINT32, TEXELS, pages[0].size_bytes),),
            pages,
            (writer.add_paged_table(checksums, VECTOR_BYTES, (2, 0), rows),),
            (entry("main", 0, layers), entry("add", 1, layers), entry("half", 0, layers // 2)),
            Plan(2 * pages[0].size_bytes, tuple(range(layers))),
            state_parts=(cache_bytes, VECTOR_BYTES),
            reserved_bytes=RESERVED_BYTES,
        )
        attachments = tuple(writer.add_attachment(*each) for each in ATTACHMENTS.items())
        program = replace(program, attachments=attachments)
        writer.finish(edit(program))

    powers = np.array([pow(3, exponent, MODULUS) for exponent in range(layers * rows + 1)])
    constant = powers[-2::-1] @ (weights.reshape(-1, WIDTH) % MODULUS)

    def reference(inputs):
        v = (inputs["x"] + table[inputs["ids"][0]].sum(axis=0)).astype("int64")
        return ((powers[-1] * v + constant) % MODULUS).astype("float32")[None]

    x = random.integers(0, 100, WIDTH).astype("float32")
    firsts = (0, rows - 1, rows, len(table) - 1)
    inputs, *others = (
        {"x": x, "ids": (at + np.arange(tokens)[None]) % len(table)} for at in firsts
    )
    return Sample(path, program, inputs, reference, tuple(others))


def _struct(*words):
    """Every field that these tests touch takes eight bytes. The first is the struct's size."""
    return (ctypes.c_uint64 * (1 + len(words)))(8 + 8 * len(words), *words)


@functools.cache
def _library():
    library = ctypes.CDLL(str(native_dir() / "lib/libflashmem.so"))
    library.flashmem_last_error.restype = ctypes.c_char_p
    library.flashmem_model_package.restype = ctypes.c_void_p
    for name in ("engine_release", "model_release", "model_close", "model_refund", "state_release"):
        getattr(library, f"flashmem_{name}").restype = None
    return library


def call(name, *arguments):
    wide = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
    if getattr(_library(), f"flashmem_{name}")(*wide):
        raise Error(_library().flashmem_last_error().decode())


def _make(name, *arguments):
    handle = ctypes.c_void_p()
    call(name, *arguments, ctypes.byref(handle))
    return handle.value


def _get(name, words, *arguments):
    call(name, *arguments, found := _struct(*[0] * words))
    return found[1:]


class CModel(contextlib.ExitStack):
    """A model in an engine of its own."""

    def __init__(self, path, budget_bytes=0, read_bytes_per_second=0):
        super().__init__()
        api = 2 if ON_VULKAN else 1  # FLASHMEM_API_VULKAN, FLASHMEM_API_OPENCL
        options = _struct(budget_bytes, 0, read_bytes_per_second, 0, 0, 0, 0, api)
        self.engine = _make("engine_create", options)
        self.callback(call, "engine_release", self.engine)
        name = ctypes.create_string_buffer(bytes(path))
        self.model = _make("model_load", self.engine, _struct(ctypes.addressof(name)))
        self.callback(call, "model_release", self.model)
        self.package = _library().flashmem_model_package(ctypes.c_void_p(self.model))
        self.identity, self.reserved_bytes, self._attachments = _get(
            "package_get_info", 13, self.package
        )[10:]
        self._states = []
        self.callback(lambda: [self.release(state) for state in self._states[:]])

    def attachments(self):
        found = {}
        for index in range(self._attachments):
            name, size_bytes = _get("package_get_attachment", 2, self.package, index)
            data = ctypes.create_string_buffer(size_bytes)
            call("model_read_attachment", self.model, index, data, size_bytes)
            found[ctypes.string_at(name).decode()] = data.raw
        return found

    @property
    def peak_bytes(self):
        return _get("engine_get_stats", 4, self.engine)[2]

    @property
    def bytes_read(self):
        return _get("engine_get_stats", 4, self.engine)[3]

    @property
    def kept_bytes(self):
        return _get("model_get_stats", 2, self.model)[1]

    def state(self):
        self._states.append(_make("state_create", self.model))
        return self._states[-1]

    def release(self, state):
        self._states.remove(state)
        call("state_release", state)

    def run(self, inputs, entry=0, state=0, interrupted=None):
        y = np.zeros((1, WIDTH), "float32")
        buffers = np.array([(a.ctypes.data, a.nbytes) for a in (*inputs.values(), y)], "uint64")
        callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: interrupted() or 0)
        polled = ctypes.cast(callback, ctypes.c_void_p).value if interrupted else 0
        tensors = (buffers.ctypes.data, 2, buffers[2:].ctypes.data, 1)
        call("run", self.model, _struct(entry, *tensors, 0, 0, polled, *[0] * 6, state))
        return y
