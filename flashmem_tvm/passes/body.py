"""Reading `main` one binding at a time while writing its replacement."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import ir, relax

from flashmem_tvm.errors import Error
from flashmem_tvm.ir.calls import control_operands, is_control, operator_of, with_plain_sizes
from flashmem_tvm.ir.expr import nodes_in, shape_of
from flashmem_tvm.ir.graph import GUARDS, LAYERS, STATES
from flashmem_tvm.ir.kernel import Kernel, read_kernel, write_kernel
from flashmem_tvm.ir.weights import Weight

Weights = dict[str, Weight]


@dataclass(frozen=True, eq=False)
class KernelCall:
    """One launch in the IR. `previous` is the output so far, for all tiles but the first."""

    function: ir.GlobalVar
    kernel: Kernel
    inputs: tuple[ir.Expr, ...]
    tile: tuple[int, ...]
    previous: ir.Expr | None


class Body:
    """The function `main` of a module, in the form that `ir.graph.Graph` describes.

    Iterating yields the old bindings, with aliases and tuples looked through and earlier
    replacements applied. A pass answers each with `keep` or `replace`, and then calls `finish`.
    Weights that a pass derives are added to `weights`, under their parameter's name.
    """

    def __init__(self, module: tvm.IRModule, weights: Weights) -> None:
        self.module, self.weights = module, weights
        self.main = module["main"]
        self.attributes = dict(self.main.attrs.items())
        count = int(self.attributes.get("num_input", len(self.main.params)))
        self.inputs: list[ir.Var] = list(self.main.params)[:count]
        self.state_count = int(self.attributes.get(STATES, 0))
        self._weight_parameters = dict.fromkeys(list(self.main.params)[count:])
        self._old_layers = {str(k): int(v) for k, v in self.attributes.get(LAYERS, {}).items()}
        self._builder = relax.BlockBuilder(module)
        self._replaced: dict[ir.Var, ir.Expr] = {}
        self._kernels: dict[ir.GlobalVar, Kernel] = {}
        self._bindings: list[relax.VarBinding] = []

    def __iter__(self) -> Iterator[tuple[ir.Var, ir.Expr]]:
        for block in self.main.body.blocks:
            for binding in block.bindings:
                value = self.current(binding.value)
                if isinstance(value, ir.Call | ir.TupleGetItem):
                    yield binding.var, value
                elif isinstance(value, relax.If | relax.Function):
                    raise Error(
                        "the model chooses a branch or defines a function at run time; "
                        "only straight-line graphs can be compiled"
                    )
                else:
                    self.replace(binding.var, value)

    def current(self, expr: ir.Expr) -> ir.Expr:
        """`expr` with the replacements made so far."""
        if isinstance(expr, ir.Var):
            return self._replaced.get(expr, expr)
        if isinstance(expr, ir.Tuple):
            return ir.Tuple([self.current(field) for field in expr.fields])
        if isinstance(expr, ir.TupleGetItem):
            whole = self.current(expr.tuple_value)
            if isinstance(whole, ir.Tuple):
                return whole.fields[expr.index]
            return ir.TupleGetItem(whole, expr.index)
        if isinstance(expr, ir.Call):
            arguments = [self.current(argument) for argument in expr.args]
            return ir.Call(expr.op, arguments, expr.attrs, expr.ty_args, ret_ty=expr.ty)
        return expr

    def outputs(self) -> list[ir.Expr]:
        """What `main` returns. Valid once the bindings have been read."""
        result = self.current(self.main.body.body)
        return list(result.fields) if isinstance(result, ir.Tuple) else [result]

    def next_states(self) -> slice:
        """Which of the outputs are the state for the next run. Those before them have names."""
        end = len(self.outputs()) - len(self.attributes.get(GUARDS, ()))
        return slice(end - self.state_count, end)

    def weight(self, expr: ir.Expr) -> Weight | None:
        """The weight that `expr` stands for, if it is a weight parameter or a constant."""
        if isinstance(expr, ir.GenericConst):
            return Weight.from_array("constant", np.asarray(expr.value.numpy()))
        if isinstance(expr, ir.Var) and expr in self._weight_parameters:
            return self.weights[expr.name]
        return None

    def add_weight(self, weight: Weight, dtype: str | None = None) -> ir.Var:
        """A new parameter. Its `dtype` may be wider than the one that the weight is stored in."""
        number = len(self.weights)
        while (name := f"w{number}") in self.weights:
            number += 1
        self.weights[name] = weight
        parameter = relax.Var(name, relax.TensorType(weight.shape, dtype or weight.dtype))
        self._weight_parameters[parameter] = None
        return parameter

    def emit(self, value: ir.Expr) -> ir.Var:
        """Bind one call, whose arguments are not calls themselves."""
        value = with_plain_sizes(self._builder.normalize(value))
        variable = relax.DataflowVar(f"v{len(self._bindings)}", value.ty)
        self._bindings.append(relax.VarBinding(variable, value))
        return variable

    def emit_te(self, compute: Callable[..., tvm.te.Tensor], *tensors: ir.Expr) -> ir.Var:
        return self.emit(self._builder.call_te(compute, *tensors))

    def keep(self, variable: ir.Var, value: ir.Expr) -> None:
        self.replace(variable, self.emit(value))

    def replace(self, variable: ir.Var, expr: ir.Expr) -> None:
        self._replaced[variable] = expr

    def kernel_call(self, value: ir.Expr) -> KernelCall | None:
        """`value` as a launch, in a module that has been fused."""
        if operator_of(value) not in ("call_tir", "call_tir_inplace"):
            return None
        function, arguments = value.args[0], list(value.args[1].fields)
        if function not in self._kernels:
            self._kernels[function] = read_kernel(self.module[function])
        kernel = self._kernels[function]
        previous = arguments.pop() if operator_of(value) == "call_tir_inplace" else None
        count = len(kernel.inputs)
        tile = tuple(int(number) for number in arguments[count:])
        return KernelCall(function, kernel, tuple(arguments[:count]), tile, previous)

    def reads(self, value: ir.Expr) -> Sequence[ir.Expr]:
        """The tensors that a launch or a control reads, in a module that has been fused."""
        call = self.kernel_call(value)
        return control_operands(value) if call is None else call.inputs

    def add_kernel(self, kernel: Kernel, name: str) -> ir.GlobalVar:
        """Equal kernels get the same function."""
        function = self._builder.add_func(write_kernel(kernel), name)
        self._kernels.setdefault(function, kernel)
        return function

    def emit_launch(
        self,
        function: ir.GlobalVar,
        inputs: Sequence[ir.Expr],
        tile: Sequence[int] = (),
        previous: ir.Expr | None = None,
    ) -> ir.Var:
        output = self._kernels[function].output
        result = relax.TensorType(shape_of(output), str(output.dtype))
        arguments = [*inputs, *(tvm.tirx.IntImm("int32", number) for number in tile)]
        if previous is None:
            return self.emit(relax.call_tir(function, arguments, result))
        return self.emit(
            relax.call_tir_inplace(function, [*arguments, previous], len(arguments), result)
        )

    def finish(self, outputs: Sequence[ir.Expr] | None = None) -> tvm.IRModule:
        """The new module, without the bindings, weights and functions that nothing uses."""
        result = ir.Tuple(list(self.outputs() if outputs is None else outputs))
        result = self._builder.normalize(result)
        returned = relax.Var("outputs", result.ty)
        live, used = [relax.VarBinding(returned, result)], set(_names_in(result))
        for binding in reversed(self._bindings):
            is_annotation = isinstance(binding.var.ty, ir.TupleType) and not binding.var.ty.fields
            if binding.var in used or is_annotation or is_control(binding.value):
                live.append(binding)
                used.update(_names_in(binding.value))
        parameters = self.inputs + [each for each in self._weight_parameters if each in used]
        body = relax.SeqExpr([relax.DataflowBlock(live[::-1])], returned)
        main = relax.Function(parameters, body, result.ty).with_attr(
            self.attributes
            | {"num_input": len(self.inputs), "global_symbol": "main", LAYERS: self._layers(used)}
        )
        functions = {
            name: each for name, each in self._builder.get().functions.items() if name in used
        }
        return relax.transform.Normalize()(tvm.IRModule(functions | {ir.GlobalVar("main"): main}))

    def layer(self, variable: ir.Var) -> int | None:
        """Which tensor of the user's model an old variable is, if any."""
        return self._old_layers.get(variable.name)

    def _layers(self, live: set[ir.Expr]) -> dict[str, int]:
        layers: dict[str, int] = {}
        for old, new in self._replaced.items():
            number = self.layer(old)
            if number is not None and isinstance(new, relax.DataflowVar) and new in live:
                layers.setdefault(new.name, number)
        return layers


def _names_in(expr: ir.Expr) -> list[ir.Expr]:
    return nodes_in(expr, (ir.Var, ir.GlobalVar))
