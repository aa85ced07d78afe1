"""Turns ONNX tensors into weights, wherever their bytes are kept."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import limits
from flashmem_tvm.frontends.mapped import mapped_weight
from flashmem_tvm.frontends.model_file import read_head
from flashmem_tvm.frontends.operators.node import numpy_type
from flashmem_tvm.ir.weights import Weight

_PACKED_BITS = {"int4": 4, "uint4": 4, "float4": 4, "int2": 2, "uint2": 2, "float6": 6}


class TensorReader:
    """Reads the tensors of the model at `model_path`, or of one in memory when that is None."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, Path] = {}

    def weight(self, tensor: onnx.TensorProto, name: str) -> Weight:
        shape = tuple(tensor.dims)
        limits.check_shape(f"weight {name!r}", shape)
        dtype = numpy_type(tensor.data_type)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return Weight(name, shape, dtype.name, lambda: _decode(tensor, name))

        entries = {entry.key: entry.value for entry in tensor.external_data}
        bits = _PACKED_BITS.get(dtype.name.split("_")[0], 8 * dtype.itemsize)
        size_bytes = -(-math.prod(shape) * bits // 8)
        offset, length = entries.get("offset", "0"), entries.get("length", str(size_bytes))
        if not offset.isdecimal() or length != str(size_bytes) or dtype.hasobject:
            raise Error(
                f"weight {name!r} of shape {shape} and type {dtype} needs {size_bytes} bytes, but "
                f"the model gives it {length} at offset {offset}; export the model again"
            )
        path = self._external_file(entries.get("location", ""))
        if bits >= 8:
            return mapped_weight(name, shape, dtype, path, int(offset))
        packed = mapped_weight(name, (size_bytes,), np.dtype(np.uint8), path, int(offset))

        def unpack() -> np.ndarray:
            raw = packed.read().tobytes()
            whole = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw)
            return _decode(whole, name)

        return Weight(name, shape, dtype.name, unpack)

    def sparse_weight(self, sparse: onnx.SparseTensorProto, name: str) -> Weight:
        shape = tuple(sparse.dims)
        limits.check_shape(f"weight {name!r}", shape)
        values, indices = self.weight(sparse.values, name), self.weight(sparse.indices, name)

        def densify() -> np.ndarray:
            dense, places = np.zeros(shape, values.dtype), indices.read()
            try:
                flat = np.ravel_multi_index(tuple(places.T), shape) if places.ndim > 1 else places
                dense.reshape(-1)[flat] = values.read()
            except (ValueError, IndexError) as failure:
                raise _damaged(name, failure) from failure
            return dense

        return Weight(name, shape, values.dtype, densify)

    def _external_file(self, location: str) -> Path:
        if location in self._files:
            return self._files[location]
        if self._model_path is None:
            raise Error(
                f"the model keeps weights in {location!r}, but a ModelProto has no folder to look "
                "in; pass the path of the .onnx file instead"
            )
        folder = self._model_path.parent.resolve()
        # Download caches link both the model and its data into one folder of blobs.
        allowed = (folder, self._model_path.resolve().parent)
        path = None if "\0" in location else (folder / location).resolve()
        if path is None or not any(path.is_relative_to(root) for root in allowed):
            raise Error(
                f"the model's external data {location!r} lies outside its folder {folder}; copy "
                "the data there and save the model with a relative location"
            )
        if not path.is_file():
            raise Error(
                f"the model keeps its weights in {location!r}, which is missing from {folder}; "
                "put that file beside the model"
            )
        if path.stat().st_size:
            read_head(path)
        self._files[location] = path
        return path


def _decode(tensor: onnx.TensorProto, name: str) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as failure:
        raise _damaged(name, failure) from failure


def _damaged(name: str, failure: Exception) -> Error:
    return Error(f"weight {name!r} is damaged ({failure}); download or export the model again")
