"""Small packages with known answers, assembled without the compiler.

They all use the same few kernels, because a CPU driver takes about a second to compile each.
Weights and inputs are small integers, so float32 is exact and numpy gives the same bits.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashmem_tvm.package.file import Writer
from flashmem_tvm.package.program import (
    Argument,
    ArgumentKind,
    Assign,
    Entry,
    Format,
    Guard,
    Jump,
    Kernel,
    Launch,
    Launches,
    Live,
    LookUp,
    Lookup,
    Operation,
    Origin,
    Plan,
    Program,
    ReadBack,
    Require,
    SlotClass,
    Tensor,
    Term,
    Variable,
    Visit,
)
from tests.vulkan.mode import for_api

WIDTH = 64  # floats in a vector, and in a row of a page
MODULUS = 251
TABLE_ROWS = 100
CHUNK_BYTES = 16 << 10
GUARD_MESSAGE = "x[0] is negative; give a value from 0"

PRELUDE = f"""
#define KERNEL __kernel __attribute__((reqd_work_group_size({WIDTH // 4}, 1, 1))) void
#define WRAP(v) convert_float4(convert_int4(v) % {MODULUS})
__constant sampler_t nearest = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
"""
# Every row of a page, and their order, matter to the answer.
LAYER = """
KERNEL layer(__global float4* arena, int at, __read_only image2d_t page, int rows, int scale,
             __global const float4* biases, int bias) {
  int i = get_global_id(0);
  float4 v = arena[at + i] + biases[bias + i];
  for (int row = 0; row < rows; ++row)
    v = WRAP(v * 3 + rint(read_imagef(page, nearest, (int2)(i, row)) * scale));
  arena[at + i] = v;
}"""
# to[i] += from[i % count] * factor, with `to` first cleared unless `keep`.
ADD = """
KERNEL add(__global float4* to, int to_at, __global const float4* from, int from_at, int count,
           int factor, int keep) {
  int i = get_global_id(0);
  to[to_at + i] = (keep ? to[to_at + i] : 0) + from[from_at + i % count] * factor;
}"""
NEGATIVE = """
KERNEL negative(__global int* arena, int flag) {
  if (get_global_id(0) == 0) arena[flag] = as_float(arena[0]) < 0;
}"""
KERNELS = tuple(
    for_api(Kernel(name, source, WIDTH // 4, 0))
    for name, source in (("layer", LAYER), ("add", ADD), ("negative", NEGATIVE))
)
ARENA, STATE = Argument(ArgumentKind.ARENA), Argument(ArgumentKind.STATE)
STORED = {Format.FLOAT32: "float32", Format.FLOAT16: "float16", Format.UNORM8: "uint8"}


def number(value: int) -> Argument:
    return Argument(ArgumentKind.SCALAR, value)


def page_of(visit: int) -> Argument:
    return Argument(ArgumentKind.PAGE, visit)


@dataclass(frozen=True)
class Sample:
    path: Path
    program: Program
    inputs: dict[str, np.ndarray]
    reference: Callable[[dict[str, np.ndarray]], np.ndarray]
    other_inputs: tuple[dict[str, np.ndarray], ...] = ()  # of other sizes, for other paths

    @property
    def expected(self) -> np.ndarray:
        return self.reference(self.inputs)

    @property
    def page_bytes(self) -> int:
        return sum(page.size_bytes for page in self.program.pages)

    @property
    def row_bytes(self) -> int:
        """What a run reads from the table, checksums included."""
        return self.inputs["ids"].size * (WIDTH * 4 + 8)

    def check(self, outputs: dict[str, np.ndarray]) -> None:
        assert outputs["y"].tobytes() == self.expected.tobytes()

    def save_arrays(self) -> Path:
        """Writes the inputs and their answers beside the package, for native/sample.h."""
        for case, inputs in enumerate((self.inputs, *self.other_inputs)):
            for name, array in {**inputs, "y": self.reference(inputs)}.items():
                array.tofile(f"{self.path}.{name}{case or ''}")
        return self.path


def write_chain(
    path: Path,
    *,
    layers: int = 12,
    rows: int = 256,
    formats: tuple[Format, ...] = (Format.FLOAT32,),
    passes: int = 1,
    tokens: int = 20,
    copies: int = 1,
    arena_bytes: int = 0,
    lookahead_bytes: int = 1 << 18,
    seed: int = 0,
    edit: Callable[[Program], Program] = lambda program: program,
) -> Sample:
    """y = `copies` of (x plus a table row for each id, through `passes` over `layers` pages).

    Pages have from half of `rows` to all of them. One buffer page has the biases of four layers.
    """
    random = np.random.default_rng(seed)
    heights = [rows, *random.integers(max(rows // 2, 1), rows + 1, layers - 1).tolist()]
    weights = [random.integers(0, 256, (height, WIDTH)) for height in heights]
    biases = random.integers(0, 256, (layers, WIDTH)).astype("float32")
    table = random.integers(0, 256, (TABLE_ROWS, WIDTH)).astype("float32")
    vector_bytes, texels = WIDTH * 4, WIDTH // 4
    rows_at = 2 * vector_bytes + -(-tokens * 8 // vector_bytes) * vector_bytes
    output_at = rows_at + tokens * vector_bytes

    def add(to_bytes: int, from_bytes: int, groups: int, keep: int) -> Launch:
        arguments = (ARENA, number(to_bytes // 16), ARENA, number(from_bytes // 16))
        return Launch(1, groups, WIDTH, (*arguments, number(texels), number(1), number(keep)))

    launches = [Launch(2, 1, 1, (ARENA, number(WIDTH)))]
    launches += [add(0, rows_at + token * vector_bytes, 1, 1) for token in range(tokens)]
    visits: list[Visit] = []
    for layer in list(range(layers)) * passes:
        at = len(launches)
        if layer % 4 == 0:
            bias_visit = len(visits)
            visits.append(Visit(layers + layer // 4, at, at + min(3, layers - 1 - layer)))
        scale = 255 if formats[layer % len(formats)] == Format.UNORM8 else 1
        weight = (page_of(len(visits)), number(heights[layer]), number(scale))
        bias = (page_of(bias_visit), number(layer % 4 * texels))
        launches.append(Launch(0, 1, heights[layer] * WIDTH, (ARENA, number(0), *weight, *bias)))
        visits.append(Visit(layer, at, at))
    launches.append(add(output_at, 0, copies, 0))

    entry = Entry(
        "main",
        max(arena_bytes, output_at + copies * vector_bytes),
        (
            Tensor("x", "float32", (WIDTH,), 0),
            Tensor("ids", "int64", (1, tokens), 2 * vector_bytes),
        ),
        (Tensor("y", "float32", (copies, WIDTH), output_at),),
        (Lookup(0, 1, rows_at),),
        (Guard(vector_bytes, GUARD_MESSAGE),),
        tuple(visits),
        tuple(launches),
    )
    classes = [SlotClass(form, texels, rows * texels * form.texel_bytes) for form in formats]
    classes.append(SlotClass(Format.BUFFER, 0, 4 * vector_bytes))
    with path.open("wb") as file:
        writer = Writer(file, CHUNK_BYTES if rows <= 1024 else 512 << 10)
        pages = []
        for layer, weight_rows in enumerate(weights):
            slot_class = layer % len(formats)
            data = weight_rows.astype(STORED[formats[slot_class]]).tobytes()
            pages.append(writer.add_page(slot_class, data))
        for first in range(0, layers, 4):
            pages.append(writer.add_page(len(formats), biases[first : first + 4].tobytes()))
        program = Program(
            "test",
            sum(page.size_bytes for page in pages) + table.nbytes,
            writer.chunk_bytes,
            0,
            PRELUDE,
            KERNELS,
            tuple(classes),
            tuple(pages),
            (writer.add_table([table]),),
            (entry,),
            Plan(lookahead_bytes, tuple(range(len(pages)))),
        )
        writer.finish(edit(program))

    # A layer is v -> 3^rows * (v + bias) + the sum of 3^(rows below) * row, modulo MODULUS.
    powers = np.array([pow(3, exponent, MODULUS) for exponent in range(rows + 1)])
    sums = [powers[: len(weight_rows)][::-1] @ weight_rows for weight_rows in weights]

    def reference(inputs: dict[str, np.ndarray]) -> np.ndarray:
        v = (inputs["x"] + table[inputs["ids"][0]].sum(axis=0)).astype("int64")
        for layer in list(range(layers)) * passes:
            v = (
                powers[heights[layer]] * (v + biases[layer].astype("int64")) + sums[layer]
            ) % MODULUS
        return np.tile(v.astype("float32"), (copies, 1))

    inputs = {
        "x": random.integers(0, 100, WIDTH).astype("float32"),
        "ids": random.integers(0, TABLE_ROWS, (1, tokens)),
    }
    return Sample(path, program, inputs, reference)


def write_accumulator(path: Path, *, steps: int = 1) -> Path:
    """State, and three entries that each add `x * factor` to it `steps` times and return it."""

    def entry(name: str, vectors: int) -> Entry:
        size_bytes, texels = vectors * WIDTH * 4, vectors * WIDTH // 4
        factor = Argument(ArgumentKind.INPUT_SCALAR, 1)
        zero, one, count = number(0), number(1), number(texels)
        accumulate = Launch(1, vectors, 1, (STATE, zero, ARENA, zero, count, factor, one))
        return Entry(
            name,
            size_bytes + 16,
            (
                Tensor("x", "float32", (vectors, WIDTH), 0),
                Tensor("factor", "int64", (), size_bytes),
            ),
            (Tensor("total", "float32", (vectors, WIDTH), 0), Tensor("none", "bool", (0, 3), 0)),
            (),
            (),
            (),
            (
                *[accumulate] * steps,
                Launch(1, vectors, 1, (ARENA, zero, STATE, zero, count, one, zero)),
            ),
        )

    peek = dataclasses.replace(entry("peek", 1), launches=entry("peek", 1).launches[-1:])
    entries = (entry("add", 1), entry("add", 2), peek)
    with path.open("wb") as file:
        Writer(file).finish(
            Program(
                "test",
                0,
                CHUNK_BYTES,
                WIDTH * 8,
                PRELUDE,
                KERNELS,
                (),
                (),
                (),
                entries,
                Plan(0, ()),
            )
        )
    return path


class Terms(list):
    """An entry's terms, in the making. Each call adds one and returns its number."""

    def __call__(self, operation: str, a: int, b: int = 0) -> int:
        self.append(Term(Operation[operation], a, b))
        return len(self) - 1


def write_entry(path: Path, entry: Entry, *others: Entry) -> Path:
    """A package with no weights."""
    entries, plan = (entry, *others), Plan(0, ())
    with path.open("wb") as file:
        Writer(file).finish(
            Program("test", 0, CHUNK_BYTES, 0, PRELUDE, KERNELS, (), (), (), entries, plan)
        )
    return path


UNLUCKY_MESSAGE = "the model cannot take 13 ids; give more or fewer"


def write_paths(
    path: Path,
    *,
    tokens: int = 24,
    layers: int = 3,
    rows: int = 96,
    copies: int = 1,
    edit: Callable[[Program], Program] = lambda program: program,
) -> Sample:
    """Every kind of step. There are three groups of `layers` pages, and 1 to `tokens` ids.

    v = x plus a table row for each id; then through group 0 if x[0] was negative, else group 1;
    then through group 2 once for every four ids. y = `copies` of v for each id, and twice as many
    if x[0] was negative.
    """
    random = np.random.default_rng(0)
    weights = random.integers(0, 256, (3, layers, rows, WIDTH))
    table = random.integers(1, 256, (TABLE_ROWS, WIDTH))
    texels, flag_at, ids_at = WIDTH // 4, WIDTH * 4, WIDTH * 8
    rows_at = ids_at + -(-tokens // 2) * 16
    output_at, most_rows = rows_at + tokens * WIDTH * 4, 2 * tokens * copies

    t = Terms()
    n, flag, i = (t("VARIABLE", variable) for variable in range(3))
    zero, one, unlucky = t("CONSTANT", 0), t("CONSTANT", 1), t("CONSTANT", 13)
    width, next_i = t("CONSTANT", WIDTH), t("ADD", i, one)
    row = t("ADD", t("CONSTANT", rows_at // 16), t("MULTIPLY", i, t("CONSTANT", texels)))
    height = t("MULTIPLY", t("MULTIPLY", n, t("CONSTANT", copies)), t("ADD", flag, one))

    def add(to_texel: int, source: Argument, keep: int, groups: int = 1, live=None) -> Launch:
        arguments = (ARENA, number(to_texel), ARENA, source, *map(number, (texels, 1, keep)))
        return Launch(1, groups, WIDTH, arguments, live=live)

    launches = [Launch(2, 1, 1, (ARENA, number(flag_at // 4)))]
    launches.append(add(0, Argument(ArgumentKind.TERM, row), 1))
    for page in range(3 * layers):  # The first id's row is every layer's bias.
        weight, bias = (page_of(page), number(rows), number(1)), (ARENA, number(rows_at // 16))
        launches.append(Launch(0, 1, rows * WIDTH, (ARENA, number(0), *weight, *bias)))
    launches.append(add(output_at // 16, number(0), 0, most_rows, Live(height, height, height)))
    steps = (
        Require(t("SUBTRACT", n, unlucky), UNLUCKY_MESSAGE),
        LookUp(0),
        Launches(1),
        ReadBack(flag_at, 1, 1),
        *(Launches(1), Assign(2, next_i), Jump(t("SUBTRACT", n, i), 8), Jump(zero, 4)),
        *(Jump(flag, 11), Launches(layers), Jump(zero, 12), Launches(layers)),
        *(Assign(2, zero), Jump(t("LESS", i, t("DIVIDE", n, t("CONSTANT", 4))), 17)),
        *(Launches(layers), Assign(2, next_i), Jump(zero, 13)),
        Launches(1),
    )
    entry = Entry(
        "main",
        output_at + most_rows * WIDTH * 4,
        (
            Tensor("x", "float32", (WIDTH,), 0),
            Tensor("ids", "int64", (1, tokens), ids_at, (one, n)),
        ),
        (Tensor("y", "float32", (most_rows, WIDTH), output_at, (height, width)),),
        (Lookup(0, 1, rows_at),),
        (),
        tuple(Visit(page, page + 2, page + 2) for page in range(3 * layers)),
        tuple(launches),
        (
            Variable("tokens", 1, tokens, Origin.SHAPE, 1, 1),
            Variable("is negative", 0, 1, Origin.STEP),
            Variable("round", 0, tokens, Origin.STEP),
        ),
        tuple(t),
        steps,
    )
    with path.open("wb") as file:
        writer = Writer(file, CHUNK_BYTES)
        matrices = weights.reshape(-1, rows, WIDTH).astype("float32")
        pages = tuple(writer.add_page(0, matrix.tobytes()) for matrix in matrices)
        program = Program(
            "test",
            matrices.nbytes,
            CHUNK_BYTES,
            0,
            PRELUDE,
            KERNELS,
            (SlotClass(Format.FLOAT32, texels, pages[0].size_bytes),),
            pages,
            (writer.add_table([table.astype("float32")]),),
            (entry,),
            Plan(1 << 30, tuple(range(len(pages)))),
        )
        writer.finish(edit(program))

    def reference(inputs: dict[str, np.ndarray]) -> np.ndarray:
        ids, is_negative = inputs["ids"][0], bool(inputs["x"][0] < 0)
        v = inputs["x"].astype("int64") + table[ids].sum(axis=0)
        for group in (0 if is_negative else 1, *[2] * (len(ids) // 4)):
            for matrix in weights[group]:
                v = v + table[ids[0]]
                for values in matrix:
                    v = (v * 3 + values) % MODULUS
        return np.tile(v.astype("float32"), (len(ids) * copies * (1 + is_negative), 1))

    cases = [(tokens, False), (1, True), (5, False), (tokens, True), (2, False), (9, True)]
    inputs, *others = (path_inputs(*case) for case in cases)
    return Sample(path, program, inputs, reference, tuple(others))


def path_inputs(tokens: int, is_negative: bool = False) -> dict[str, np.ndarray]:
    random = np.random.default_rng(tokens)
    x = random.integers(0, 100, WIDTH).astype("float32")
    x[0] = -1 if is_negative else 1
    return {"x": x, "ids": random.integers(0, TABLE_ROWS, (1, tokens))}
