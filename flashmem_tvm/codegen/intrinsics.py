"""What a scheduled function may say beyond plain TIR, in terms that belong to no GPU API.

Such a function takes pointers and then ints. Its body lies inside two thread scopes, of the work
groups and of their items. It loads and stores its own arrays as TIR buffers, and all else through
these intrinsics. Arithmetic wraps at its type's width, and a minimum or maximum passes NaN on.
"""

from enum import Enum

from tvm import ir, tirx

# On a loop: how many copies of its body the driver may make.
UNROLL = "flashmem.unroll"
GROUP_SCOPE, ITEM_SCOPE = "blockIdx.x", "threadIdx.x"


class Intrinsic(Enum):
    """`at` counts values of the type that is moved. A pointer to float16 stores float32."""

    LOAD = "load"  # (pointer, at)
    STORE = "store"  # (pointer, at, value)
    READ_TEXEL = "read_texel"  # (texture, x, y), within the texture, as four floats or uint32
    READ_VIEW = "read_view"  # (view, x): as four floats
    WRITE_TEXEL = "write_texel"  # (texture, x, y, value)
    VECTOR = "vector"  # (each lane)
    ADD_PRODUCTS = "add_products"  # (sum, v, a, b, c, d): sum + v[0] * a + ... + v[3] * d
    ADD_BYTE_PRODUCTS = "add_byte_products"  # (sum, a, b): an int32 plus the products of four int8
    HIGH_PRODUCT = "high_product"  # (a, b): the upper half of the product
    HALVES = "halves"  # (word): its two float16, the low one first, as float32
    LARGER = "larger"  # (a, b): of floats, lane by lane; it passes over NaN
    COUNT_UP = "count_up"  # (an int32 in local memory): adds 1 atomically; gives what it was
    FULL_BARRIER = "full_barrier"  # (): a barrier that also waits for writes through pointers
    BARRIER = "barrier"  # (): waits for the group, and for its writes to local memory

    def __call__(self, dtype: str, *arguments: ir.Expr) -> ir.Expr:
        """One that is called only for its effect has the `dtype` "void"."""
        has_effect = dtype == "void" or self is Intrinsic.COUNT_UP
        call = tirx.call_extern if has_effect else tirx.call_pure_extern
        return call(dtype, self.value, *arguments)


def intrinsic_of(call: ir.Call) -> Intrinsic | None:
    """If there is one, its arguments follow the call's first."""
    return Intrinsic(call.args[0].value) if call.op.name.endswith("_extern") else None


def function_of(call: ir.Call) -> str:
    """The name of one of TVM's own functions, such as "exp"."""
    return str(call.op.name).rpartition(".")[2]
