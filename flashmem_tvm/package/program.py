"""The program of a package. Fields are stored in the order declared here; see docs/format.md."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

# The int64 input of a model that draws random numbers.
SEED_INPUT = "flashmem_seed"
ALIGNMENT_BYTES = 16 << 10
CHECKSUM_BYTES = 8
STAGING_STEP = 0
MOST_MEMBERS = 1024  # of a set

Signed = Annotated[int, "signed"]  # Every other integer is stored unsigned.


class Format(IntEnum):
    """How a slot holds a page: as a buffer, or as a 2D RGBA image with this channel type."""

    BUFFER = 0
    FLOAT32 = 1
    FLOAT16 = 2
    UNORM8 = 3
    UINT32 = 4

    @property
    def texel_bytes(self) -> int:
        return (1, 16, 8, 4, 16)[self]


class ArgumentKind(IntEnum):
    SCALAR = 0  # `value` itself, as an int
    ARENA = 1  # the run's activation buffer
    STATE = 2  # buffer number `value` of the run's state
    PAGE = 3  # the slot that holds the page of visit number `value`
    INPUT_SCALAR = 4  # the one element of integer input number `value`, as an int
    SCRATCH = 5  # the run's scratch image number `value`
    TERM = 6  # the term number `value`, as an int
    CHOSEN = 7  # the slot of the member in lane `value` of the launch's choice
    VIEW = 8  # the arena as one row of texels, whose `Format` is `value`


class OperatorClass(IntEnum):
    """How a launch uses memory, and so how well it bears an upload beside it."""

    CONTRACTION = 0  # matmul and convolution
    ELEMENTWISE = 1
    ROWS = 2  # softmax, norms and other reductions


class Origin(IntEnum):
    """Where a variable's value comes from."""

    SHAPE = 0  # the size of axis `axis` of input `input`
    VALUE = 1  # the one element of integer or bool input `input`
    STEP = 2  # starts at `low`, and is set by steps


class Operation(IntEnum):
    CONSTANT = 0  # `a` itself
    VARIABLE = 1  # variable number `a`
    ADD = 2  # From here on, `a` and `b` are the numbers of earlier terms.
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5  # rounds down, and gives 0 for a divisor of 0
    MIN = 6
    MAX = 7
    LESS = 8  # 0 or 1


@dataclass(frozen=True)
class Kernel:
    """`source` is OpenCL C and `shader` is SPIR-V. A package's kernels all have the same ones."""

    name: str
    source: str
    group_size: int
    local_bytes: int
    shader: bytes = b""


@dataclass(frozen=True)
class SlotClass:
    format: Format
    width_texels: int
    capacity_bytes: int


@dataclass(frozen=True)
class Page:
    slot_class: int
    file_offset: int
    size_bytes: int
    checksums: tuple[int, ...]
    weights: tuple[str, ...] = ()  # the model's names for what it holds


@dataclass(frozen=True)
class PageSet:
    """Pages of one class that a run chooses among, such as a layer's experts."""

    first_page: int
    members: int


@dataclass(frozen=True)
class Table:
    """With `pages`, the rows lie in those, and `file_offset` is that of their checksums."""

    file_offset: int
    rows: int
    row_bytes: int
    digest: int = 0  # of all its rows, which makes the header depend on them
    pages: tuple[int, ...] = ()
    rows_per_page: int = 0

    @property
    def stored_bytes(self) -> int:
        """What lies at `file_offset`."""
        return self.rows * (CHECKSUM_BYTES + (0 if self.pages else self.row_bytes))


@dataclass(frozen=True)
class Attachment:
    """Bytes for a library above the runtime, such as a tokenizer's tables."""

    name: str
    file_offset: int
    size_bytes: int
    checksum: int


@dataclass(frozen=True)
class Variable:
    """Outside `low` to `high` a run fails, with `message` if there is one."""

    name: str
    low: Signed
    high: Signed
    origin: Origin
    input: int = 0
    axis: int = 0
    message: str = ""


@dataclass(frozen=True)
class Term:
    """A 64-bit integer that follows from the variables. Results beyond that range saturate."""

    operation: Operation
    a: int = 0
    b: int = 0


@dataclass(frozen=True)
class Tensor:
    """With `sizes`, it lies dense at its live sizes, and `shape` holds their upper bounds."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    arena_offset: int
    sizes: tuple[int, ...] = ()  # a term for each axis
    on_host: bool = False  # of an input that no kernel reads from the arena, so it is not copied


@dataclass(frozen=True)
class Lookup:
    table: int
    input: int
    arena_offset: int


@dataclass(frozen=True)
class Guard:
    arena_offset: int
    message: str


@dataclass(frozen=True)
class Visit:
    """One stay of a page on the device: from before `first_launch` until `last_launch` has run."""

    page: int
    first_launch: int
    last_launch: int


@dataclass(frozen=True)
class Argument:
    kind: ArgumentKind
    value: int = 0


@dataclass(frozen=True)
class Live:
    """The terms that give a launch's figures at the live sizes."""

    groups: int
    flops: int
    traffic_bytes: int


@dataclass(frozen=True)
class Launch:
    """With `live`, the plain figures are those at the bounds."""

    kernel: int
    groups: int
    flops: int
    arguments: tuple[Argument, ...]
    operator_class: OperatorClass = OperatorClass.CONTRACTION
    traffic_bytes: int = 0
    live: Live | None = None


@dataclass(frozen=True)
class Launches:
    """The next `count` launches."""

    count: int


@dataclass(frozen=True)
class LookUp:
    lookup: int


@dataclass(frozen=True)
class ReadBack:
    """Waits for the device, and copies `count` int32 into consecutive variables."""

    arena_offset: int
    variable: int
    count: int


@dataclass(frozen=True)
class Assign:
    variable: int
    term: int


@dataclass(frozen=True)
class Jump:
    """If the term is 0, the run goes on at step number `step`."""

    term: int
    step: int


@dataclass(frozen=True)
class Require:
    """If the term is 0, the run fails with the message."""

    term: int
    message: str


@dataclass(frozen=True)
class Choose:
    """Runs the next `count` launches for the chosen members of a set, up to `lanes` at a time.

    From `variable` on come how often `tokens` tokens chose each member, and then what this step
    sets: how many lanes are in use, a stride, and for each lane its member and where its page
    starts, in bytes. If `whole_members` is not 0, the launches can instead find that many members
    by themselves, `stride` bytes apart in lane 0.
    """

    count: int
    page_set: int
    variable: int
    lanes: int
    tokens: int  # a term
    whole_members: int = 0


# In the order of their stored kinds.
Step = Launches | LookUp | ReadBack | Assign | Jump | Require | Choose


@dataclass(frozen=True)
class Entry:
    name: str
    arena_bytes: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    lookups: tuple[Lookup, ...]
    guards: tuple[Guard, ...]
    visits: tuple[Visit, ...]
    launches: tuple[Launch, ...]
    variables: tuple[Variable, ...] = ()
    terms: tuple[Term, ...] = ()
    steps: tuple[Step, ...] = ()  # with none: every lookup, then every launch
    alias: str = ""  # another name that finds it


@dataclass(frozen=True)
class Plan:
    """With `budget_bytes`, which is what it was made for, `stream_order` replaces the lookahead."""

    lookahead_bytes: int
    keep_order: tuple[int, ...]
    budget_bytes: int = 0
    stream_order: tuple[int, ...] = ()  # STAGING_STEP, or one more than a slot class
    gates: tuple[tuple[int, ...], ...] = ()  # by entry and visit; a list may be empty


@dataclass(frozen=True)
class Program:
    target: str
    weight_bytes: int
    chunk_bytes: int
    state_bytes: int
    prelude: str
    kernels: tuple[Kernel, ...]
    slot_classes: tuple[SlotClass, ...]
    pages: tuple[Page, ...]
    tables: tuple[Table, ...]
    entries: tuple[Entry, ...]
    plan: Plan
    options: str = ""  # the compiler's, as JSON
    scratch: tuple[int, ...] = ()  # the slot class of each scratch image
    half_arithmetic: bool = False  # whether a kernel computes in half precision
    state_parts: tuple[int, ...] = ()  # the sizes of the state's buffers, unless it is one
    reserved_bytes: int = 0  # host memory for a library above the runtime, in the smallest budget
    attachments: tuple[Attachment, ...] = ()
    sets: tuple[PageSet, ...] = ()  # They hold the last pages, which no plan or visit names.
    launch_flops: int = 0  # Unless 0, the runtime makes a launch with more in parts.

    @property
    def visited_pages(self) -> tuple[Page, ...]:
        return self.pages[: self.sets[0].first_page] if self.sets else self.pages
