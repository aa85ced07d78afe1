"""The TVM passes that take a Relax graph to a list of launches, in the order of `pipeline`.

A pass that reads or derives weights takes the dictionary that maps parameter names to them.
"""

from collections.abc import Collection

import tvm

from flashmem_tvm.encodings.precision import Precision
from flashmem_tvm.ir.operands import Storage
from flashmem_tvm.passes.annotate_launches import AnnotateLaunches
from flashmem_tvm.passes.bands import RunInBands
from flashmem_tvm.passes.body import Weights
from flashmem_tvm.passes.choose_members import ChooseMembers
from flashmem_tvm.passes.cut_weights import CutWeights
from flashmem_tvm.passes.fold_batch_norm import FoldBatchNorm
from flashmem_tvm.passes.fold_weights import FoldWeights
from flashmem_tvm.passes.fusion import Fuse
from flashmem_tvm.passes.halve_activations import HalveActivations
from flashmem_tvm.passes.lay_out_tiles import LayOutTiles
from flashmem_tvm.passes.legalize import Legalize
from flashmem_tvm.passes.merge_matmuls import MergeMatmuls
from flashmem_tvm.passes.pack_pages import PackPages
from flashmem_tvm.passes.read_rows import ReadRows
from flashmem_tvm.passes.split_fusions import SplitFusions
from flashmem_tvm.passes.store_state import StoreState
from flashmem_tvm.passes.winograd import Convolutions, Winograd

__all__ = [
    "AnnotateLaunches",
    "ChooseMembers",
    "CutWeights",
    "FoldBatchNorm",
    "FoldWeights",
    "Fuse",
    "HalveActivations",
    "LayOutTiles",
    "Legalize",
    "MergeMatmuls",
    "PackPages",
    "Precision",
    "ReadRows",
    "RunInBands",
    "SplitFusions",
    "Storage",
    "StoreState",
    "pipeline",
]

# Merged weights are built whole in memory while packing, so merging stops at this size.
_MAX_MERGED_ELEMENTS = 1 << 23


def pipeline(
    weights: Weights,
    precision: Precision,
    storage: Storage,
    page_bytes: int,
    *,
    half_activations: bool = False,
    for_any_shape: bool = False,
    split_weights: Collection[str] = (),
    band_bytes: int | None = None,
    for_phone: bool = False,
    loads_halves: bool = False,
    convolutions: Convolutions | None = None,
) -> list[tvm.transform.Pass]:
    return [
        FoldWeights(weights),
        FoldBatchNorm(weights),
        MergeMatmuls(weights, _MAX_MERGED_ELEMENTS),
        FoldWeights(weights),
        *([Winograd(weights, convolutions)] if convolutions else []),
        ReadRows(weights, precision),
        ChooseMembers(weights, precision, storage),
        Legalize(),
        Fuse(weights, bare_operands=for_phone),
        SplitFusions(weights, split_weights),
        CutWeights(weights, precision, page_bytes, for_any_shape),
        *([HalveActivations(weights, loads_halves)] if half_activations else []),
        *([RunInBands(weights, band_bytes, page_bytes)] if band_bytes else []),
        LayOutTiles(weights, storage, in_words=for_phone),
        StoreState(weights),
        PackPages(weights, page_bytes),
        AnnotateLaunches(weights),
    ]
