"""Why an operator is refused, and the limits of those that are not. The manual quotes both."""

_REASONS = {
    "it works on strings or hash tables": (
        *("HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_SIZE", "HASHTABLE_LOOKUP"),
        *("SKIP_GRAM", "LSH_PROJECTION"),
    ),
    "converters seldom write it": (
        *("CALL", "CONCAT_EMBEDDINGS", "EMBEDDING_LOOKUP_SPARSE", "REDUCE_WINDOW"),
    ),
}
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names}

_STATE = "Its state lasts between runs, and has the batch size that the file gives it."
_INTEGER = "The integer form is computed in float32, and its state is rounded at each step."
_LIMITS = {
    "Its axes must be constants.": (
        *("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL"),
        *("ARG_MAX", "ARG_MIN", "CUMSUM", "EXPAND_DIMS", "TRANSPOSE", "REVERSE_V2", "SPLIT"),
        "SPLIT_V",
    ),
    "Its sizes must follow from constants and shapes.": (
        *("RESHAPE", "TILE", "BROADCAST_TO", "BROADCAST_ARGS", "FILL", "RANGE", "SPLIT_V", "PAD"),
        *("PADV2", "MIRROR_PAD", "TOPK_V2", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "ONE_HOT"),
        *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
        *("SCATTER_ND", "SPARSE_TO_DENSE", "SLICE", "DILATE"),
        *(f"UNSORTED_SEGMENT_{kind}" for kind in ("SUM", "PROD", "MAX", "MIN")),
    ),
    "Its numbers follow from `flashmem_seed`, and are not LiteRT's.": (
        *("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"),
    ),
    "Its largest number of boxes must be a constant, and any sigma 0.": (
        *("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"),
    ),
    "Its start may come at run time.": ("SLICE",),
    "Its bounds must follow from constants and shapes; a lone index may come at run time.": (
        "STRIDED_SLICE",
    ),
    "A negative index counts from the end, where LiteRT fails.": (
        *("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "SCATTER_ND", "SPARSE_TO_DENSE"),
    ),
    "Its segments must be constants.": ("SEGMENT_SUM",),
    _STATE: (
        *("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM", "SVDF", "RNN"),
        *("UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"),
    ),
    _INTEGER: ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"),
    'Not the "basic" kernel.': ("LSTM",),
    "Not with shuffled weights.": ("FULLY_CONNECTED",),
    "Each result must have one type and number of axes on both sides.": ("IF",),
    "A tensor that grows needs a counter that bounds the steps, or `--max-extent`.": ("WHILE",),
    "A variable keeps one fixed shape.": ("ASSIGN_VARIABLE",),
    "It runs before whichever entry comes first after loading or `reset_state`.": ("CALL_ONCE",),
    "It is computed by its decomposition.": ("STABLEHLO_COMPOSITE",),
    "Only between integer types.": ("BITCAST",),
    "It is a matrix product, so the work is the square of the length. Its result may only be "
    "reshaped, transposed or sliced on its way to `COMPLEX_ABS`, `REAL` or `IMAG`.": ("RFFT2D",),
    "Only of what `RFFT2D` gives.": ("COMPLEX_ABS", "REAL", "IMAG"),
}


def limits_of(name: str) -> list[str]:
    return [limit for limit, names in _LIMITS.items() if name in names]
