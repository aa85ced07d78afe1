"""Gathers as TVM's own ONNX importer writes them."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import flashmem_tvm as flashmem
from tests.frontends.harness import make_model
from tests.relax_build.modules import floats, module_of, run, variable
from tests.small_models import node

TABLE = floats(8192, 64)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_imported_table_is_read_by_row(dtype):
    ids = np.array([[5, -1, 8191, -8192]], dtype)
    model = make_model([node("Gather", ["table", "ids"], ["y"])], {"ids": ids}, {"table": TABLE})
    module = flashmem.transform(budget=TABLE.nbytes // 2)(from_onnx(model))
    np.testing.assert_array_equal(run(module, ids), TABLE[ids])


def test_indices_that_wrap_at_another_size_keep_their_arithmetic():
    def gather(ids):
        wrapped = relax.op.add(ids, relax.const(100, "int64"))
        rows = relax.op.where(relax.op.less(ids, relax.const(0, "int64")), wrapped, ids)
        return relax.op.take(relax.const(TABLE), rows, axis=0)

    module = flashmem.transform()(module_of(gather, variable("ids", (2,), "int64")))
    np.testing.assert_array_equal(run(module, np.int64([-1, 7])), TABLE[[99, 7]])
