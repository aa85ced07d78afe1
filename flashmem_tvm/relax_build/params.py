"""Matches the arrays in `transform(params=...)` to a function's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax

from flashmem_tvm.errors import Error
from flashmem_tvm.ir.calls import tensor_dtype, tensor_shape
from flashmem_tvm.ir.weights import Weight
from flashmem_tvm.support.wording import listed

# By parameter name; or, as `relax.frontend.detach_params` gives them, a list by function name.
Params = Mapping[Any, Any] | Sequence[Any]


def bind_params(
    functions: Mapping[str, relax.Function], params: Params | None
) -> dict[str, dict[ir.Var, Weight]]:
    """For each function, the parameters that are weights."""
    if isinstance(params, list | tuple):
        params = dict.fromkeys(functions, params)
    if not isinstance(params, Mapping | None):
        raise Error(f"params is a {type(params).__name__}; give a dict from name to array")
    given = {key.name if isinstance(key, ir.Var) else key: x for key, x in (params or {}).items()}
    names = dict.fromkeys(each.name for f in functions.values() for each in f.params)
    for key in given:
        if key not in names and not (key in functions and _is_list(given[key])):
            raise Error(
                f"params has {key!r}, which is no parameter of {' or '.join(functions)}; "
                f"choose from {listed(names)}"
            )
    return {name: _bind(name, function, given) for name, function in functions.items()}


def as_weight(name: str, value: Any) -> Weight:
    """Without a copy, so that a memory-mapped array stays on disk."""
    if isinstance(value, tvm.runtime.Tensor):
        dtype = str(value.dtype)
        in_place = value.device == tvm.cpu() and dtype not in ("bfloat16", "bool")
        read = (lambda: np.from_dlpack(value)) if in_place else value.numpy
        return Weight(name, tuple(map(int, value.shape)), dtype, read)
    try:
        return Weight.from_array(name, np.asarray(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"the weight {name!r} is not an array ({error}); give a numpy array") from None


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _bind(name: str, function: relax.Function, given: Mapping[str, Any]) -> dict[ir.Var, Weight]:
    parameters, attributes = list(function.params), dict(function.attrs.items())
    declared = parameters[int(attributes.get("num_input", len(parameters))) :]
    values: dict[ir.Var, Any] = {}
    arrays = given[name] if _is_list(given.get(name)) else attributes.get("params")
    if arrays is not None:
        most = len(declared if "num_input" in attributes else parameters)
        if len(arrays) > most:
            raise Error(
                f"params has {len(arrays)} arrays for {name}, which takes {most} weights; "
                "give one for each"
            )
        values = dict(zip(parameters[len(parameters) - len(arrays) :], arrays, strict=True))
    values |= {each: given[each.name] for each in parameters if each.name in given}
    if missing := [each.name for each in declared if each not in values]:
        raise Error(
            f"{name} has weights without values: {listed(missing)}; give them as "
            "flashmem.transform(params=...), since relax.build(params=...) comes after every pass"
        )
    return {parameter: _checked(parameter, value) for parameter, value in values.items()}


def _checked(parameter: ir.Var, value: Any) -> Weight:
    weight = as_weight(parameter.name, value)
    shape, dtype = tensor_shape(parameter), tensor_dtype(parameter)
    if (weight.shape, weight.dtype) != (shape, dtype):
        raise Error(
            f"the weight {parameter.name!r} is {weight.dtype}{list(weight.shape)} and its "
            f"parameter is {dtype}{list(shape)}; give an array of that type and shape"
        )
    return weight
