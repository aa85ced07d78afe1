"""Symbolic sizes and branches through `flashmem.transform`, against numpy."""

import numpy as np
import pytest
import tvm
from tvm import ir, relax
from tvm.relax import op

from flashmem_tvm import Error
from flashmem_tvm.relax_build import transform
from tests.relax_build.modules import WIDTH, W, assert_close, floats, layer, module_of, variable


def machine(module, **options):
    built = relax.build(transform(**options)(module), "llvm")
    function = relax.VirtualMachine(built, tvm.cpu())["main"]
    return lambda *arrays: function(*map(tvm.runtime.tensor, arrays)).numpy()


@pytest.mark.parametrize("by_attribute", [False, True])
def test_one_build_serves_a_symbolic_size(by_attribute):
    n = ir.Var("n", "int64")

    def body(x):
        rows = op.reshape(layer(x, W), [n * 2, W.shape[1] // 2])
        return op.nn.softmax(op.concat([rows, op.mean(rows, 0, keepdims=True)]), 0)

    attributes = {"tir_var_upper_bound": {"n": 9}} if by_attribute else {}
    module = module_of(body, variable("x", (n, WIDTH)), **attributes)
    function = machine(module, shapes=None if by_attribute else {"x": (range(1, 10), WIDTH)})
    for count in (1, 5, 9):
        rows = np.tanh((x := floats(count, WIDTH)) @ W).reshape(2 * count, -1)
        shares = np.exp(np.vstack([rows, rows.mean(0)]))
        assert_close(function(x), shares / shares.sum(0))
    with pytest.raises(Error, match="10"):
        function(floats(10, WIDTH))


def test_a_branch_is_chosen_by_each_run():
    builder, x, flag = (
        relax.BlockBuilder(),
        variable(),
        relax.Var("flag", relax.TensorType((), "bool")),
    )
    with builder.function("main", [x, flag]):
        sides = (relax.SeqExpr([], each) for each in (op.tanh(x), op.negative(x)))
        builder.emit_func_output(builder.emit(relax.If(flag, *sides)))
    function, values = machine(builder.get()), floats(*map(int, x.ty.shape.values))
    assert_close(function(values, np.array(True)), np.tanh(values))
    assert_close(function(values, np.array(False)), -values)


def test_sizes_that_only_share_a_name_are_independent():
    parameters = [variable(name, (ir.Var("n", "int64"), WIDTH)) for name in "abc"]
    module = module_of(lambda *x: op.concat(x), *parameters, tir_var_upper_bound={"n": 4})
    arrays = [floats(count, WIDTH, seed=count) for count in (1, 2, 3)]
    assert_close(machine(module)(*arrays), np.vstack(arrays))
