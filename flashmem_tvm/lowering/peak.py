"""Naming the tensors that are alive when an entry's arena is at its fullest."""

from collections.abc import Mapping

import numpy as np

from flashmem_tvm.ir.bands import is_banded
from flashmem_tvm.lowering.flow import Call, Flow, Storage
from flashmem_tvm.package.provenance import PeakTensor


def peak_tensors(
    flow: Flow, names: Mapping[Storage, str], layers: Mapping[int, str]
) -> tuple[PeakTensor, ...]:
    """`names` has the inputs and outputs, and `layers` the model's name for a launch's result."""
    usage = np.zeros(len(flow.calls) + 2, np.int64)
    for each in flow.storages:
        usage[each.first + 1 : each.last + 2] += each.size_bytes
    fullest, found, before = int(usage.argmax()) - 1, dict(names), ""
    for number, call in enumerate(flow.calls):
        if isinstance(call, Call) and isinstance(result := call.operands[-1], Storage):
            if number in layers:
                found[result] = before = names.get(result, layers[number])
            what = "a band" if is_banded(call.kernel.kernel) else "a result"
            found.setdefault(
                result, f"{what} of launch {number}" + f", after {before}" * bool(before)
            )
    alive = (
        PeakTensor(found.get(each, f"a result of launch {max(each.first, 0)}"), each.size_bytes)
        for each in flow.storages
        if each.first <= fullest <= each.last
    )
    return tuple(sorted(alive, key=lambda each: -each.size_bytes))
