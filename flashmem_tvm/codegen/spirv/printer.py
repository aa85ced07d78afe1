"""Walking a scheduled function's statements and expressions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from flashmem_tvm.codegen.intrinsics import (
    GROUP_SCOPE,
    UNROLL,
    Intrinsic,
    function_of,
    intrinsic_of,
)
from flashmem_tvm.codegen.spirv.functions import EXTENDED, WRITTEN
from flashmem_tvm.codegen.spirv.longs import Long, count_ones, leading_zeros
from flashmem_tvm.codegen.spirv.module import Module
from flashmem_tvm.codegen.spirv.numbering import (
    BuiltIn,
    Capability,
    Decoration,
    Glsl,
    LoopControl,
    Op,
    Scope,
    Semantics,
    Space,
)
from flashmem_tvm.codegen.spirv.parameters import Buffer, Image, halves, integers
from flashmem_tvm.codegen.spirv.values import (
    Array,
    Value,
    constant,
    element_of,
    is_long,
    lanes_of,
    select,
    vector,
)
from flashmem_tvm.codegen.targets import Capabilities
from flashmem_tvm.ir.expr import dtype_of, shape_of
from flashmem_tvm.ir.kernel import TEXTURE_SCOPE, VIEW_SCOPE

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    **{tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul},
    **{tirx.Div: operator.truediv, tirx.Mod: operator.mod},
    **{tirx.BitwiseAnd: operator.and_, tirx.BitwiseOr: operator.or_, tirx.BitwiseXor: operator.xor},
    **{tirx.And: operator.and_, tirx.Or: operator.or_},
    **{tirx.LShift: operator.lshift, tirx.RShift: operator.rshift},
    **{tirx.LT: operator.lt, tirx.LE: operator.le, tirx.GT: operator.gt, tirx.GE: operator.ge},
    **{tirx.EQ: lambda a, b: a.equals(b), tirx.NE: lambda a, b: a.differs(b)},
    **{tirx.Min: lambda a, b: a.least(b), tirx.Max: lambda a, b: a.most(b)},
}
_PACKED_BYTES = 0
_ARITHMETIC = frozenset((tirx.Add, tirx.Sub, tirx.Mul, tirx.Div))
_LOGIC = frozenset((tirx.And, tirx.Or, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor))


def shader_of(function: tirx.PrimFunc, group_size: int, asked: Capabilities) -> bytes:
    """The function's operations have been lowered."""
    module = Module()
    if asked.subgroups:
        module.capabilities |= {Capability.SUBGROUPS, Capability.SUBGROUP_ARITHMETIC}
    if asked.integer_dot_products:
        module.capabilities |= {Capability.PACKED_BYTES, Capability.DOT_PRODUCT}
    return _Printer(module).function(function, group_size)


def _is_zero(node: ir.Expr) -> bool:
    return isinstance(node, tirx.FloatImm) and node.value == 0


def _cast(value: Value, element: str) -> Value:
    if not is_long(value.dtype) and not is_long(element):
        return value.cast(element)
    if lanes_of(value.dtype) > 1:
        return vector([_cast(lane, element) for lane in value.lanes()])
    if not is_long(value.dtype):
        return Long.converted(value, element == "int64").value
    if is_long(element):
        return Value(value.module, element, value.ids)
    return Long.of(value).cast(element)


def _binary(kind: type, a: Value, b: Value) -> Value:
    if is_long(a.dtype):
        found = _BINARY[kind](Long.of(a), Long.of(_cast(b, a.dtype)))
        return found.value if isinstance(found, Long) else found
    if a.dtype.startswith("bool") and kind not in _LOGIC:
        return _binary(kind, a.cast("uint32"), b.cast("uint32")).cast("bool")
    if a.is_float and kind is tirx.Mod:
        return _function("fmod", a.dtype, [a, b])
    return _BINARY[kind](a, b)


def _function(name: str, dtype: str, arguments: list[Value]) -> Value:
    first, element = arguments[0], element_of(dtype)
    if name == "reinterpret":
        return _cast(first, element) if is_long(dtype) else first.bits_as(element)
    if name in EXTENDED:
        return first.apply(EXTENDED[name], *arguments[1:])
    write = ({"popcount": count_ones, "clz": leading_zeros} | WRITTEN)[name]
    lanes = zip(*(each.lanes() for each in arguments), strict=True)
    return vector([_cast(write(*lane), element) for lane in lanes])


class _Printer:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._values: dict[ir.Var, Value] = {}
        self._arrays: dict[ir.Var, Array] = {}
        self._buffers: dict[ir.Var, Buffer] = {}
        self._images: dict[ir.Var, Image] = {}
        self._shares_buffers = False

    def function(self, function: tirx.PrimFunc, group_size: int) -> bytes:
        module, parameters, scalars = self._module, list(function.params), []
        for at, each in enumerate(parameters):
            if not isinstance(each.ty, ir.PointerType):
                scalars.append(each)
            elif each.ty.storage_scope in (TEXTURE_SCOPE, VIEW_SCOPE):
                self._images[each] = Image(module, at)
            else:
                self._buffers[each] = Buffer(module, at, str(each.ty.element_type.dtype))
        with module.function(module.shared_type(Op.TYPE_VOID), []) as (main,):
            self._first_group, *values = integers(module, 1 + len(scalars), len(parameters))
            self._values |= zip(scalars, values, strict=True)
            self._statement(function.body)
            module.do(Op.RETURN)
        bound = self._buffers | self._images
        letters = (bound[p].finish(self._shares_buffers) if p in bound else "c" for p in parameters)
        return module.to_bytes(main, group_size, "".join(letters))

    def _statement(self, node: tirx.Stmt) -> None:
        module = self._module
        match node:
            case tirx.Bind():
                self._values[node.var] = self._value(node.value)
            case tirx.BufferStore():
                self._arrays[node.buffer][self._value(node.indices[0])] = self._value(node.value)
            case tirx.SeqStmt():
                for each in node.seq:
                    self._statement(each)
            case tirx.Evaluate():
                if isinstance(node.value, ir.Call):
                    self._effect(node.value)
            case tirx.IfThenElse():
                condition = self._value(node.condition)
                with module.when(condition.id):
                    self._statement(node.then_case)
                if node.else_case is not None:
                    with module.when((~condition).id):
                        self._statement(node.else_case)
            case tirx.For():
                self._loop(node)
            case tirx.AllocBuffer():
                array, (count,) = node.buffer, shape_of(node.buffer)
                space = Space.WORKGROUP if array.scope() == "shared" else Space.FUNCTION
                self._arrays[array] = Array(module, str(array.dtype), count, space)
            case tirx.AttrStmt():
                is_group = node.node.thread_tag == GROUP_SCOPE
                own = self._built_in(BuiltIn.GROUP if is_group else BuiltIn.ITEM)
                self._values[node.node.var] = own + self._first_group if is_group else own
                self._statement(node.body)
            case _:
                raise TypeError(f"a scheduled function cannot hold {type(node).__name__}")

    def _built_in(self, which: BuiltIn) -> Value:
        module, kind = self._module, self._module.type_of("int32x3")
        module.inputs.append(variable := module.variable(Space.INPUT, kind))
        module.decorate(variable, Decoration.BUILT_IN, which)
        return Value(module, "int32x3", (module.pure(Op.LOAD, kind, variable),)).lane(0)

    def _loop(self, loop: tirx.For) -> None:
        """SPIR-V 1.3 cannot ask for a number of copies, so they are made here."""
        module, end = self._module, self._value(loop.extent)
        copies = int(loop.annotations[UNROLL]) if UNROLL in loop.annotations else None
        control = LoopControl.FREE if copies is None else LoopControl.DO_NOT_UNROLL

        def turn(step: Value) -> None:
            self._values[loop.loop_var] = step
            self._statement(loop.body)

        def turns(start: Value, stop: Value, stride: int) -> None:
            with module.loop(start.id, stop.id, stride, control) as step:
                first = Value(module, "int32", (step,))
                for at in range(stride):
                    turn(first + at if at else first)

        if copies is not None and isinstance(loop.extent, tirx.IntImm):
            count = int(loop.extent)
            looped = 0 if count <= copies else count - count % copies
            if looped:
                turns(end.like(0), end.like(looped), copies)
            for at in range(looped, count):
                turn(end.like(at))
        elif copies is None or copies == 1:
            turns(end.like(0), end, 1)
        else:
            turns(end.like(0), whole := end.most(0) / copies * copies, copies)
            turns(whole, end, 1)

    def _value(self, node: ir.Expr) -> Value:
        if isinstance(node, ir.Var):
            return self._values[node]
        if (kind := type(node)) in (tirx.Add, tirx.Sub) and (fused := self._fused(node)):
            return fused
        if kind in _BINARY:
            a, b = self._value(node.a), self._value(node.b)
            is_shift = kind is tirx.LShift or kind is tirx.RShift
            if is_shift and not is_long(a.dtype) and not isinstance(node.b, tirx.IntImm):
                b &= 31
            if kind in _ARITHMETIC and a.dtype == "float32":
                is_same = a.ids == b.ids and kind in (tirx.Sub, tirx.Div)
                a = self._hidden(a) if is_same or _is_zero(node.a) else a
                b = self._hidden(b) if _is_zero(node.b) else b
            return _binary(kind, a, b)
        match node:
            case tirx.IntImm() | tirx.FloatImm():
                return constant(self._module, node.value, dtype_of(node))
            case tirx.Shuffle():
                return self._value(node.vectors[0]).lane(int(node.indices[0]))
            case ir.Call():
                return self._call(node, dtype_of(node))
            case ir.TensorLoad():
                return self._arrays[node.source][self._value(node.indices[0])]
            case tirx.Select():
                return select(
                    *map(self._value, (node.condition, node.true_value, node.false_value))
                )
            case tirx.Cast():
                return _cast(self._value(node.value), element_of(dtype_of(node)))
            case tirx.Broadcast():
                return vector([self._value(node.value)] * lanes_of(dtype_of(node)))
            case tirx.Not() | tirx.BitwiseNot():
                value = self._value(node.a)
                return (~Long.of(value)).value if is_long(value.dtype) else ~value
            case tirx.Let():
                self._values[node.var] = self._value(node.value)
                return self._value(node.body)
        raise TypeError(f"a scheduled function cannot hold {kind.__name__}")

    def _hidden(self, value: Value) -> Value:
        """The same, where the driver cannot see so. lavapipe folds x * 0 and x - x regardless."""
        return (value.bits_as("int32") | self._first_group >> 31).bits_as("float32")

    def _fused(self, node: ir.Expr) -> Value | None:
        """A product and a sum in one expression become one instruction, as they may in C."""
        is_sum = isinstance(node, tirx.Add)
        for product, term, is_first in ((node.b, node.a, False), (node.a, node.b, True)):
            if isinstance(product, tirx.Mul) and dtype_of(product).startswith("float"):
                factors = product.a, product.b
                if any(map(_is_zero, factors)):
                    continue
                c, a, b = map(self._value, (term, *factors))
                return (a if is_sum or is_first else -a).times_plus(
                    b, c if is_sum or not is_first else -c
                )
        return None

    def _call(self, call: ir.Call, dtype: str) -> Value:
        if (intrinsic := intrinsic_of(call)) is None:
            return _function(function_of(call), dtype, list(map(self._value, call.args)))
        module, (_, first, *others) = self._module, call.args
        rest = list(map(self._value, others))
        match intrinsic:
            case Intrinsic.LOAD:
                return self._buffers[first].load(rest[0], dtype)
            case Intrinsic.READ_TEXEL | Intrinsic.READ_VIEW:
                return self._images[first].read(rest, dtype)
            case Intrinsic.VECTOR:
                return vector([self._value(first), *rest])
            case Intrinsic.ADD_PRODUCTS:
                lefts = (vector([lane] * lanes_of(dtype)) for lane in rest[0].lanes())
                return functools.reduce(
                    lambda total, pair: pair[0].times_plus(pair[1], total),
                    zip(lefts, rest[1:], strict=True),
                    self._value(first),
                )
            case Intrinsic.ADD_BYTE_PRODUCTS:
                found = module.pure(
                    Op.S_DOT, module.type_of(dtype), rest[0].id, rest[1].id, _PACKED_BYTES
                )
                return self._value(first) + Value(module, dtype, (found,))
            case Intrinsic.HIGH_PRODUCT:
                return self._value(first).high_product(rest[0])
            case Intrinsic.HALVES:
                return halves(self._value(first))
            case Intrinsic.LARGER:
                return self._value(first).apply(Glsl.N_MAX, rest[0])
            case Intrinsic.COUNT_UP:
                (place,) = self._arrays[first.source].places(self._value(first.indices[0]))
                operands = map(module.word, (Scope.WORKGROUP, Semantics.RELAXED, 1))
                old = module.fresh(Op.ATOMIC_ADD, module.type_of(dtype), place, *operands)
                return Value(module, dtype, (old,))
        raise TypeError(f"{intrinsic.value} has no value")

    def _effect(self, call: ir.Call) -> None:
        module, (_, *arguments) = self._module, call.args
        match intrinsic := intrinsic_of(call):
            case Intrinsic.STORE:
                self._buffers[arguments[0]].store(*map(self._value, arguments[1:]))
            case Intrinsic.WRITE_TEXEL:
                self._images[arguments[0]].write(*map(self._value, arguments[1:]))
            case Intrinsic.BARRIER | Intrinsic.FULL_BARRIER:
                self._shares_buffers |= (is_full := intrinsic is Intrinsic.FULL_BARRIER)
                order = (
                    Semantics.ACQUIRE_RELEASE | Semantics.WORKGROUP | Semantics.BUFFERS * is_full
                )
                module.do(Op.CONTROL_BARRIER, *map(module.word, (*[Scope.WORKGROUP] * 2, order)))
            case _:
                self._value(call)
