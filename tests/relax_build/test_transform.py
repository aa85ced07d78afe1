"""`flashmem.transform` before `relax.build`, against numpy."""

import gc
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import ir, relax
from tvm.relax import op

from flashmem_tvm import Error, inspect, passes
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.relax_build import transform
from flashmem_tvm.relax_build.offload import _temporary_folder
from tests.relax_build.modules import (
    WIDTH,
    W,
    X,
    assert_close,
    floats,
    layer,
    module_of,
    run,
    variable,
)

EXPECTED = np.tanh(X @ W)


def with_constant():
    return module_of(lambda x: layer(x, W), variable())


def with_parameter(**attributes):
    return module_of(layer, variable(), variable("w", W.shape), **attributes)


def test_the_pass_composes_and_leaves_one_call_and_no_weights():
    module = with_constant()
    before = module.script()
    pipeline = tvm.transform.Sequential(
        [
            relax.transform.FoldConstant(),
            transform(budget="4MiB"),
            relax.transform.DeadCodeElimination(),
        ]
    )
    transformed = pipeline(module)
    assert module.script() == before
    assert "matmul" not in transformed.script()
    assert "Const" not in transformed.script()
    machine = relax.VirtualMachine(tvm.compile(transformed, "llvm"), tvm.cpu())
    assert_close(machine["main"](tvm.runtime.tensor(X)).numpy(), EXPECTED)


@pytest.mark.parametrize(
    "earlier",
    [
        [relax.get_pipeline("zero")],
        [
            relax.transform.LegalizeOps(),
            relax.transform.AnnotateTIROpPattern(),
            relax.transform.FuseOps(),
        ],
        [relax.transform.ToNonDataflow()],
    ],
    ids=["fused TIR", "private functions", "no dataflow"],
)
def test_tvms_own_passes_may_come_first(earlier):
    module = tvm.transform.Sequential([*earlier, transform()])(with_constant())
    assert "matmul" not in module.script()
    assert_close(run(module, X), EXPECTED)


@pytest.mark.parametrize(
    ("attributes", "params"),
    [
        ({}, {"w": W}),
        ({"num_input": 1}, {"main": [tvm.runtime.tensor(W)]}),
        ({"num_input": 1}, [W]),
        ({"num_input": 1, "params": [tvm.runtime.tensor(W)]}, None),
    ],
    ids=["by name", "detached", "list", "attribute"],
)
def test_params_become_weights_and_leave_the_signature(attributes, params):
    module = transform(params=params)(with_parameter(**attributes))
    assert [parameter.name for parameter in module["main"].params] == ["x"]
    assert_close(run(module, X), EXPECTED)


def test_nested_inputs_and_results_keep_their_structure():
    pair = relax.Var("pair/0", ir.TupleType([variable().ty, variable().ty]))

    def body(pair):
        y = layer(ir.TupleGetItem(pair, 1), W)
        same = op.reshape(y, op.shape_of(y))
        return ir.Tuple([ir.Tuple([same]), ir.Tuple([ir.TupleGetItem(pair, 0), y])])

    module = module_of(body, pair)
    transformed = transform()(module)
    ir.assert_structural_equal(transformed["main"].ty, module["main"].ty)
    (y,), (first, again) = run(transformed, (2 * X, X))
    assert_close(y, EXPECTED)
    np.testing.assert_array_equal(again, y)
    np.testing.assert_array_equal(first, 2 * X)


def test_a_float16_function_keeps_its_types_and_sums_in_float32():
    x, w = X.astype("float16"), W.astype("float16")
    module = module_of(
        lambda x: op.matmul(x, relax.const(w), out_dtype="float16"), variable(dtype="float16")
    )
    result = run(transform()(module), x)
    assert result.dtype == np.float16
    assert_close(result, x.astype("float32") @ w.astype("float32"), 2**-11)


def test_bfloat16_weights():
    w = W.astype(ml_dtypes.bfloat16)
    parameters = variable(), variable("w", W.shape, "bfloat16")
    module = module_of(lambda x, w: layer(x, op.astype(w, "float32")), *parameters)
    assert_close(run(transform(params={"w": w})(module), X), np.tanh(X @ w.astype("float32")))


def test_public_functions_share_one_package_and_its_weights(tmp_path):
    module = with_constant()
    w = relax.const(W)
    module.update(module_of(lambda x: layer(layer(x, w), w), variable(), name="twice"))
    transformed = transform(side_file=tmp_path / "both.fmem")(module)
    info = inspect(tmp_path / "both.fmem")
    assert [entry.name for entry in info.entries] == ["main", "twice"]
    assert info.weight_bytes == W.nbytes
    assert_close(run(transformed, X), EXPECTED)
    assert_close(run(transformed, X, name="twice"), np.tanh(EXPECTED @ W))


def test_a_function_left_to_tvm_can_call_a_compiled_one():
    builder = relax.BlockBuilder(module_of(lambda x: layer(x, W), variable(), name="network"))
    x = variable()
    with builder.function("main", [x]):
        y = builder.emit(builder.get().get_global_var("network")(x))
        builder.emit_func_output(builder.emit(op.sort(y, 1)))
    module = transform(functions=["network"])(builder.get())
    assert_close(run(module, X), np.sort(EXPECTED, 1))


def test_any_number_of_called_functions_is_written_out():
    builder, x = relax.BlockBuilder(), variable()
    with builder.function("main", [x]):
        for number in range(40):
            step = module_of(lambda y, n=number: y + relax.const(n, "float32"), variable())["main"]
            x = builder.emit(builder.add_func(step.without_attr("global_symbol"), f"f{number}")(x))
        builder.emit_func_output(x)
    assert_close(run(transform()(builder.get()), X), X + sum(range(40)))


def test_the_budget_can_change_after_loading(tmp_path):
    weights = [floats(WIDTH, WIDTH, seed=seed) / 8 for seed in range(24)]
    expected = X
    for weight in weights:
        expected = np.tanh(expected @ weight)

    def body(x):
        for weight in weights:
            x = layer(x, weight)
        return x

    offload = transform(page_size="16KiB", side_file=tmp_path / "model.fmem")
    library = relax.build(offload(module_of(body, variable())), "llvm").jit()
    main = relax.VirtualMachine(library, tvm.cpu())["main"]
    stats, set_budget = (
        library.get_function(f"flashmem_{n}", True) for n in ("stats", "set_budget")
    )

    def bytes_read_when_warm():
        for _ in range(2):
            assert_close(main(tvm.runtime.tensor(X)).numpy(), expected)
        return json.loads(stats())["bytes_read"]

    assert bytes_read_when_warm() == 0
    with pytest.raises(Error, match="too small"):
        set_budget(1)
    set_budget(inspect(tmp_path / "model.fmem").min_budget_bytes)
    assert bytes_read_when_warm() > 0


def test_the_temporary_package_goes_with_the_module():
    folder = Path(_temporary_folder().name)
    earlier = set(folder.iterdir())
    module = transform()(with_constant())
    (package,) = set(folder.iterdir()) - earlier
    del module
    gc.collect()
    assert not package.exists()


def test_one_of_our_passes_alone_keeps_the_answer_under_stock_tvm():
    module = module_of(
        lambda x, w: layer(x, op.permute_dims(w)), variable(), variable("w", W.shape), num_input=1
    )
    weights = {"w": Weight.from_array("w", W.T.copy())}
    folded = passes.FoldWeights(weights)(module)
    assert "permute_dims" not in folded.script()
    (result,) = run(folded, X, np.ascontiguousarray(weights[folded["main"].params[1].name].read()))
    assert_close(result, EXPECTED)


def branching():
    builder, flag, x = relax.BlockBuilder(), variable("flag", (), "bool"), variable()
    with builder.function("main", [flag, x]):
        y = builder.emit(relax.call_dps_packed("my_kernel", [x], x.ty))
        builder.emit_func_output(builder.emit(relax.If(flag, x, y)))
    return builder.get()


def recursive():
    builder, x = relax.BlockBuilder(), variable()
    kind = relax.FuncType([x.ty], x.ty)
    ping, pong = (builder.add_func(relax.ExternFunc(n, kind), n) for n in ("ping", "pong"))
    for own, other in ((ping, pong), (pong, ping)):
        builder.update_func(own, module_of(other, variable())["main"].without_attr("global_symbol"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(ping(x)))
    return builder.get()


def symbolic():
    return module_of(op.exp, variable(shape=(tvm.tirx.Var("batch", "int64"), 4)))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (symbolic, {}, "the symbolic size batch has no range"),
        (branching, {}, r"it calls my_kernel"),
        (recursive, {}, "it calls ping"),
        (lambda: module_of(op.unique, variable()), {}, "unique has an unknown shape"),
        (lambda: module_of(op.cumsum, variable()), {}, "cannot run on the GPU: cumsum"),
        (lambda: module_of(op.exp, variable(dtype="float64")), {}, "unsupported type float64"),
        (lambda: module_of(op.exp, variable(dtype="bfloat16")), {}, "takes or returns bfloat16"),
        (lambda: module_of(op.exp, variable(shape=(0, 4))), {}, "has no elements"),
        (lambda: module_of(op.shape_of, variable()), {}, "the result is not a tensor"),
        (lambda: with_parameter(num_input=1), {}, r"without values: w; .*transform\(params"),
        (with_parameter, {"params": {"v": W}}, "'v', which is no parameter.*choose from x, w"),
        (with_parameter, {"params": {"w": W[1:]}}, r"float32\[63, 64\] and its parameter is"),
        (with_parameter, {"params": {"w": W.astype("float64")}}, "'w' is float64"),
        (with_parameter, {"params": [W, W, W]}, "has 3 arrays"),
        (with_parameter, {"params": W}, "give a dict"),
        (with_constant, {"functions": ["decode"]}, "no Relax function 'decode'.*from main"),
        (with_constant, {"budget": "1KiB"}, r"too small .* needs at least \d+"),
        (with_constant, {"budget": "lots"}, "lots"),
        (with_constant, {"weights": "int3"}, "unknown weights"),
        (with_constant, {"device": "npu"}, "is not a device"),
        (with_constant, {"side_file": "/no/such/folder/m.fmem"}, "cannot write"),
        (tvm.IRModule, {}, "no public Relax function"),
        (lambda: transform()(with_constant()), {}, "apply flashmem.transform once"),
    ],
)
def test_what_cannot_be_compiled_is_named(make, options, message):
    module = make()
    with pytest.raises(Error, match=message):
        transform(**options)(module)
