"""Models that choose their sizes, a branch or a loop's count as they run."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import flashmem_tvm as flashmem
from tests.frontends.harness import floats, make_model

node, FLOAT = helper.make_node, TensorProto.FLOAT
WIDTH, MOST_TOKENS, TABLE_ROWS = 64, 40, 300
MATRIX_BYTES, ROW_BYTES = WIDTH * WIDTH * 4, WIDTH * 4
OPTIONS = {"shapes": {"ids": (1, range(1, MOST_TOKENS + 1))}, "page_size": "16KiB"}
LIGHT, HEAVY = ["light0"], ["heavy0", "heavy1", "heavy2"]
FIRST, LAST = [f"first{at}" for at in range(4)], [f"last{at}" for at in range(4)]


def _layers(x, weights):
    """Each gives tanh(x @ weight), under the name `after_WEIGHT`."""
    nodes = []
    for weight in weights:
        nodes.append(node("MatMul", [x, weight], [f"by_{weight}"]))
        nodes.append(node("Tanh", [f"by_{weight}"], [x := f"after_{weight}"]))
    return nodes


def _value(name, kind=FLOAT, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


def choosing_model(**changed):
    """Rows of a table go through FIRST, then LIGHT or HEAVY, `count` times "step", and LAST.

    The branch is LIGHT if `bias` adds up to more than 0, which only the device finds out.
    """
    names = [*FIRST, *LIGHT, *HEAVY, "step", *LAST]
    weights = {name: floats(WIDTH, WIDTH, seed=at) / np.float32(8) for at, name in enumerate(names)}
    weights |= {"table": floats(TABLE_ROWS, WIDTH), "zero": np.float32(0), **changed}
    light, heavy = (
        helper.make_graph(_layers("after_first3", side), side[0], [], [_value(f"after_{side[-1]}")])
        for side in (LIGHT, HEAVY)
    )
    body = helper.make_graph(
        [*_layers("carried", ["step"]), node("Identity", ["go"], ["go_on"])],
        "body",
        [_value("i", TensorProto.INT64, ()), _value("go", TensorProto.BOOL, ()), _value("carried")],
        [_value("go_on", TensorProto.BOOL, ()), _value("after_step")],
    )
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        *_layers("rows", FIRST),
        node("ReduceSum", ["bias"], ["total"], keepdims=0),
        node("Greater", ["total", "zero"], ["is_light"]),
        node("If", ["is_light"], ["chosen"], then_branch=light, else_branch=heavy),
        node("Loop", ["count", "", "chosen"], ["looped"], body=body),
        *_layers("looped", LAST),
        node("Identity", ["after_last3"], ["y"]),
    ]
    inputs = [
        _value("ids", TensorProto.INT64, (1, "tokens")),
        _value("bias", FLOAT, (4,)),
        _value("count", TensorProto.INT64, ()),
    ]
    constants = [numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "choosing", inputs, [_value("y")], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def choosing_inputs(tokens, is_light, count):
    return {
        "ids": np.arange(tokens)[None] * 7 % TABLE_ROWS,
        "bias": np.full(4, 1 if is_light else -1, np.float32),
        "count": np.array(count),
    }


def write_doubler(path):
    """y is the rows of x + z, twice over. Both inputs have from 1 to 9 rows of 3."""
    nodes = [node("Add", ["x", "z"], ["sum"]), node("Concat", ["sum", "sum"], ["y"], axis=0)]
    model = make_model(nodes, dict.fromkeys("xz", floats(1, 3)))
    for each in model.graph.input:
        each.type.tensor_type.shape.dim[0].dim_param = "rows"
    flashmem.compile(model, path, shapes={"x": (range(1, 10), 3)})
    return path
