"""Input as people give it works, or names its cause."""

import numpy as np
import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime import Engine, TensorInfo, load
from flashmem_tvm.runtime.inputs import match_inputs
from flashmem_tvm.runtime.records import EntryInfo
from flashmem_tvm.support.units import format_size, parse_rate, parse_size
from tests.runtime.packages import GUARD_MESSAGE, TABLE_ROWS, WIDTH, write_accumulator


@pytest.mark.parametrize(
    ("written", "size_bytes"),
    [
        *(("64MiB", 64 << 20), (" 64 mib ", 64 << 20), ("64Mi", 64 << 20), ("64m", 64 << 20)),
        *(("64MB", 64_000_000), ("0.5g", 1 << 29), (".5 GB", 500_000_000), ("1.1kB", 1100)),
        *(("4096", 4096), ("12 bytes", 12), ("1e6", 10**6), (4096, 4096), (np.int64(7), 7)),
    ],
)
def test_sizes_are_read_as_people_write_them(written, size_bytes):
    assert parse_size(written) == size_bytes
    assert parse_rate(f"{written}/s") == size_bytes


@pytest.mark.parametrize(
    "written", ["", "lots", "-1", "0", "1,5g", "64 MiBs", "1e99", 0, -5, True, float("nan"), [1]]
)
def test_a_bad_size_is_refused_with_examples(written):
    with pytest.raises(Error, match="write it like 64MiB"):
        parse_size(written)


def test_sizes_are_written_briefly():
    sizes = (12, 1024, 21_495_808, 3 << 30)
    assert [format_size(size) for size in sizes] == ["12 bytes", "1 KiB", "20.5 MiB", "3 GiB"]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "disguise",
    [
        lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        lambda array: array.astype("float64" if array.dtype.kind == "f" else "int32"),
        lambda array: np.frombuffer(
            bytearray(b"." + array.tobytes()), array.dtype, offset=1
        ).reshape(array.shape),
        lambda array: array.tolist(),
        read_only,
    ],
)
def test_arrays_of_any_layout_and_width_work(chain, disguise):
    with load(chain.path) as model:
        chain.check(model.run({name: disguise(array) for name, array in chain.inputs.items()}))


def test_fortran_order_is_undone(tmp_path):
    x = np.asfortranarray(np.arange(2 * WIDTH, dtype="float32").reshape(2, WIDTH))
    with load(write_accumulator(tmp_path / "m.fmem")) as model:
        assert np.array_equal(model.run({"x": x, "factor": 1})["total"], x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": 1}, r"no input 'z'; give 'x' float32\[64\], 'ids' int64\[1, 20\]"),
        ({"ids": None}, "input 'ids' is missing"),
        ({"x": np.zeros(3)}, r"'x' has shape \[3\] and the package was compiled for \[64\]"),
        ({"x": [[1], [1, 2]]}, "'x' is not an array"),
        ({"x": np.zeros(WIDTH, "uint8")}, "'x' has type uint8 and the model takes float32"),
        ({"x": np.full(WIDTH, 1e300)}, "does not fit the model's float32"),
        ({"x": np.full(WIDTH, -1.0)}, GUARD_MESSAGE.replace("[", r"\[")),
        ({"ids": np.zeros((1, 20))}, "'ids' has type float64 and the model takes int64"),
        ({"ids": np.full((1, 20), 1 << 63, "uint64")}, "does not fit the model's int64"),
        ({"ids": np.full((1, 20), TABLE_ROWS)}, "holds 100 at position 0, which is out of range"),
        ({"ids": np.full((1, 20), -TABLE_ROWS - 1)}, "holds -101 .* table of 100 rows"),
    ],
)
def test_a_wrong_input_gives_one_clear_error_and_the_next_run_works(chain, change, message):
    inputs = {name: v for name, v in {**chain.inputs, **change}.items() if v is not None}
    with load(chain.path) as model:
        with pytest.raises(Error, match=message):
            model.run(inputs)
        with pytest.raises(Error, match=message):
            model.submit(inputs).result(30)
        chain.check(model.run(chain.inputs))


@pytest.mark.parametrize(("dtype", "value"), [("int32", 1 << 31), ("uint8", -1), ("bool", 2)])
def test_integers_are_never_narrowed_with_loss(dtype, value):
    entries = [EntryInfo("main", (TensorInfo("n", (2,), dtype),), (), 0)]
    assert match_inputs(entries, {"n": [0, 1]}, None)[1][0].dtype == dtype
    with pytest.raises(Error, match=f"holds {value}, which does not fit"):
        match_inputs(entries, {"n": [0, value]}, None)


def test_a_negative_index_counts_from_the_end(chain):
    with load(chain.path) as model:
        chain.check(model.run({**chain.inputs, "ids": chain.inputs["ids"] - TABLE_ROWS}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "'tpu' is not a device"),
        ({"device": -1}, "-1 is not a device"),
        ({"device": 99}, "there is no OpenCL device 99"),
        ({"readers": 0}, "readers cannot be 0"),
        ({"read_rate": "fast"}, "'fast' is not a rate"),
    ],
)
def test_a_bad_option_names_its_cause(options, message):
    with pytest.raises(Error, match=message):
        Engine(**options)
