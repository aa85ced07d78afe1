"""Single PyTorch operators with random sizes and attributes.

Each family takes a `random.Random`, and returns a function's name, its operands and its keywords.
An operand that is a tensor becomes an input of the model, unless it is a parameter.
"""

import operator

import torch
from torch import nn

FAMILIES = {}


def family(draw):
    FAMILIES[draw.__name__] = draw
    return draw


def function(name):
    return operator.attrgetter(name.replace("F.", "nn.functional."))(torch)


def sizes(r, rank, low=1, high=7):
    return [r.randint(low, high) for _ in range(rank)]


def weight(*shape):
    return nn.Parameter(torch.randn(shape), requires_grad=False)


def flag(r):
    return r.random() < 0.5


def whole(shape, low=-9, high=9, dtype=torch.int64):
    return torch.randint(low, high + 1, shape, dtype=dtype)


def _resized(r, rank, low, high):
    if flag(r):
        return {"size": sizes(r, rank, low, high)}
    scales = [r.choice([0.5, 0.6, 0.7, 1.1, 1.3, 1.5, 1.7, 2, 2.1, 2.3, 3]) for _ in range(rank)]
    return {"scale_factor": scales, "recompute_scale_factor": r.random() < 0.2}


@family
def nearest(r):
    rank = r.randint(1, 3)
    x = torch.randn(1, 2, *sizes(r, rank, 2, high := (90, 70, 12)[rank - 1]))
    mode = r.choice(["nearest", "nearest-exact"])
    return "F.interpolate", [x], {"mode": mode, **_resized(r, rank, 1, high)}


@family
def smooth_resize(r):
    mode, rank = r.choice([("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)])
    options = {"mode": mode, "align_corners": flag(r), "antialias": rank == 2 and flag(r)}
    # With antialias, PyTorch itself is wrong on a result that is one pixel wide.
    least = 2 if options["antialias"] else 1
    x = torch.randn(1, 2, *sizes(r, rank, 2 * least, 10))
    return "F.interpolate", [x], options | _resized(r, rank, least, 12)


@family
def pool(r):
    rank, kind = r.randint(1, 3), r.choice(["max", "avg", "avg", "lp"])
    kernel = sizes(r, rank, 1, 4)
    options = {"kernel_size": kernel, "stride": sizes(r, rank, 1, 3), "ceil_mode": flag(r)}
    if kind == "lp":
        options |= {"norm_type": 2, "kernel_size": kernel[0] if rank == 1 else kernel}
    else:
        options["padding"] = [r.randint(0, size // 2) for size in kernel]
    if kind == "max":
        options |= {"dilation": sizes(r, rank, 1, 2), "return_indices": flag(r)}
    if kind == "avg":
        options["count_include_pad"] = flag(r)
        options |= {"divisor_override": 3} if rank > 1 and r.random() < 0.3 else {}
    x = torch.randn(*sizes(r, r.randint(1, 2), 1, 3), *sizes(r, rank, 7, 10))
    return f"F.{kind}_pool{rank}d", [x], options


@family
def adaptive_pool(r):
    rank = r.randint(1, 2)
    x, name = torch.randn(1, 2, *sizes(r, rank, 2, 9)), r.choice(["avg", "avg", "max"])
    # PyTorch's exporter refuses a maximum over windows of unequal size.
    counts = [
        r.choice([n for n in range(1, 5) if name == "avg" or size % n == 0]) for size in x.shape[2:]
    ]
    return f"F.adaptive_{name}_pool{rank}d", [x, counts], {}


@family
def convolution(r):
    rank, groups, (ins, outs) = r.randint(1, 3), r.randint(1, 3), sizes(r, 2, 1, 3)
    x, kernel = (
        torch.randn(r.randint(1, 2), groups * ins, *sizes(r, rank, 5, 8)),
        sizes(r, rank, 1, 3),
    )
    options = {"stride": sizes(r, rank, 1, 3), "padding": sizes(r, rank, 0, 2)}
    options |= {"dilation": sizes(r, rank, 1, 2), "groups": groups}
    bias = weight(groups * outs) if flag(r) else None
    if flag(r):
        options["output_padding"] = [r.randrange(stride) for stride in options["stride"]]
        return f"F.conv_transpose{rank}d", [x, weight(groups * ins, outs, *kernel), bias], options
    if r.random() < 0.3:
        options |= {"stride": 1, "padding": r.choice(["same", "valid"])}
    return f"F.conv{rank}d", [x, weight(groups * outs, ins, *kernel), bias], options


@family
def attention(r):
    (queries, keys, width), heads = sizes(r, 3, 1, 9), r.randint(1, 2)
    repeats, batch = r.randint(1, 2), sizes(r, r.randint(0, 1), 1, 2)
    q = torch.randn(*batch, heads * repeats, queries, width)
    k, v = (torch.randn(*batch, heads, keys, each) for each in (width, r.randint(1, 6)))
    seen = torch.rand(r.choice([(queries, keys), (*batch, 1, queries, keys), (queries, 1)])) < 0.6
    seen[..., r.randrange(queries), :] = False
    hidden = r.choice([-torch.inf, -torch.inf, torch.finfo(torch.float32).min])
    mask = r.choice([None, seen, seen, torch.randn(seen.shape).masked_fill(~seen, hidden)])
    options = {"is_causal": mask is None and flag(r), "enable_gqa": repeats > 1}
    options["scale"] = r.choice([None, None, 0.3, -0.5])
    return "F.scaled_dot_product_attention", [q, k, v, mask], options


@family
def normalisation(r):
    groups = r.randint(1, 3)
    x = torch.randn(r.randint(1, 2), channels := 2 * groups, *sizes(r, r.randint(1, 2), 3))
    last, eps = list(x.shape[-r.randint(1, 2) :]), {"eps": r.choice([1e-5, 0.1])}
    affine = [weight(channels) if flag(r) else None for _ in range(2)]
    moments = [weight(channels), nn.Parameter(torch.rand(channels) + 0.1, requires_grad=False)]
    return r.choice(
        [
            ("F.layer_norm", [x, last, *(weight(*last) if flag(r) else None for _ in "wb")], eps),
            ("F.rms_norm", [x, last, weight(*last) if flag(r) else None], eps if flag(r) else {}),
            ("F.group_norm", [x, groups, *affine], eps),
            ("F.instance_norm", [x, None, None, *affine], eps),
            ("F.batch_norm", [x, *moments, *affine], eps),
            ("F.local_response_norm", [x, r.randint(1, 4)], {"alpha": 0.3}),
            ("F.normalize", [x], {"p": r.choice([1, 2, 3]), "dim": r.randrange(x.ndim)}),
            (r.choice(["softmax", "log_softmax"]), [x, r.randrange(-x.ndim, x.ndim)], {}),
        ]
    )


@family
def activation(r):
    x = torch.randn(r.randint(1, 4), 2 * r.randint(1, 9)) * r.choice([1, 4, 40])
    plain = "relu relu6 selu silu mish hardswish hardsigmoid softsign tanhshrink logsigmoid glu"
    name, options = r.choice(
        [
            *((name, {}) for name in plain.split()),
            *((name, {"alpha": r.uniform(0.2, 2)}) for name in ("elu", "celu")),
            *((name, {"lambd": r.random()}) for name in ("hardshrink", "softshrink")),
            ("gelu", {"approximate": r.choice(["none", "tanh"])}),
            ("leaky_relu", {"negative_slope": r.choice([0, 0.1, 2])}),
            ("softplus", {"beta": r.choice([1, 0.5, 3]), "threshold": r.choice([20, 1])}),
            ("hardtanh", {"min_val": -r.random(), "max_val": r.random()}),
            ("threshold", {"threshold": r.random(), "value": -2.0}),
        ]
    )
    return f"F.{name}", [x], options


@family
def unary(r):
    names = "abs neg sign ceil floor trunc frac round exp exp2 expm1 log log2 log10 log1p sqrt "
    names += "rsqrt reciprocal sin cos atan asin acos sinh cosh tanh asinh erf erfc sigmoid logit "
    names += "isnan isinf isfinite nan_to_num signbit square sinc"
    name, x = r.choice(names.split()), torch.randn(r.randint(8, 30))
    x[:7] = torch.tensor([0, 0.5, -1.5, 2.5, torch.inf, -torch.inf, torch.nan])
    return name, [x], {}


@family
def binary(r):
    shape = sizes(r, r.randint(1, 3))
    other = [r.choice([1, size]) for size in shape[r.randrange(len(shape)) :]]
    dtypes = [r.choice([torch.float32, torch.float32, torch.int32, torch.int64]) for _ in "ab"]
    a, b = whole(shape).to(dtypes[0]), (whole(other, -4, 3) * 2 + 1).to(dtypes[1])
    a, b = (x / 4 if x.is_floating_point() else x for x in (a, b))
    name, options = r.choice(
        [
            *(
                (name, {})
                for name in [
                    "mul",
                    "floor_divide",
                    "remainder",
                    "fmod",
                    "eq",
                    "lt",
                    "ge",
                    "copysign",
                ]
            ),
            *((name, {}) for name in ["maximum", "minimum", "atan2", "logical_xor", "true_divide"]),
            *((name, {"alpha": r.choice([1, -2])}) for name in ("add", "sub")),
            *(("div", {"rounding_mode": mode}) for mode in (None, "floor", "trunc")),
        ]
    )
    takes_number = name not in ("maximum", "minimum", "atan2", "logical_xor", "copysign")
    return name, [a, r.choice([3, -2, 0.75]) if takes_number and flag(r) else b], options


@family
def power(r):
    shape = sizes(r, 2)
    return r.choice(
        [
            ("pow", [torch.randn(shape), r.choice([0, 2, 3, 5, -1, -2, 0.5, 1.5])], {}),
            ("pow", [whole(shape), r.randint(0, 6)], {}),
            ("pow", [r.choice([2, 0.5]), torch.randn(shape)], {}),
            ("pow", [torch.rand(shape), torch.randn(shape)], {}),
            ("clamp", [torch.randn(shape), r.uniform(-1, 1), r.uniform(-1, 1)], {}),
            ("round", [torch.randn(shape) * 99], {"decimals": r.randint(-1, 1)}),
        ]
    )


@family
def reduction(r):
    shape = sizes(r, r.randint(1, 4), 2)
    dims = r.sample(range(-len(shape), 0), r.randint(1, len(shape)))
    many, one = ({"dim": each, "keepdim": flag(r)} for each in (dims, dims[0]))
    x, counts = torch.randn(shape), whole(shape, -3, 3, r.choice([torch.int8, torch.int32]))
    either = r.choice([x, counts])
    return r.choice(
        [
            *((name, [either], many) for name in ("sum", "amax", "amin")),
            *((name, [x], many) for name in ("mean", "logsumexp")),
            *((name, [x], many | {"correction": r.randint(0, 1)}) for name in ("var", "std")),
            *((name, [either], one) for name in ("argmax", "argmin", "max", "min", "prod")),
            *((name, [r.choice([x > 1, counts])], one) for name in ("any", "all")),
            (r.choice(["sum", "argmax", "max", "count_nonzero"]), [either], {}),
            ("sum", [x > 0], many),
            ("linalg.vector_norm", [x, r.choice([0, 1, 2, 3, torch.inf, -torch.inf])], many),
        ]
    )


@family
def ordering(r):
    x = torch.randn(sizes(r, r.randint(1, 3), 2))
    dim = r.randrange(-x.ndim, x.ndim)
    return r.choice(
        [
            ("topk", [x, r.randint(1, x.shape[dim]), dim, flag(r)], {}),
            ("sort", [x.round()], {"dim": dim, "descending": flag(r), "stable": True}),
            ("argsort", [x, dim, flag(r)], {}),
            ("cumsum", [r.choice([x, x > 0, (x * 60).to(torch.int8)]), dim], {}),
            ("logcumsumexp", [x, dim], {}),
        ]
    )


@family
def padding(r):
    rank, mode = r.randint(1, 3), r.choice(["constant", "reflect", "replicate", "circular"])
    widths = sizes(r, 2 * rank, -1 if mode != "circular" else 0, 3)
    options = {"mode": mode} | ({"value": 1.5} if mode == "constant" else {})
    return "F.pad", [torch.randn(1, 2, *sizes(r, rank, 4)), widths], options


@family
def movement(r):
    x = torch.randn(sizes(r, r.randint(2, 4), 2, 5))
    dim, other = r.sample(range(-x.ndim, 0), 2)
    size = x.shape[dim]
    return r.choice(
        [
            ("roll", [x, [r.randint(-7, 7), r.randint(-7, 7)], [dim, other]], {}),
            ("roll", [x, r.randint(-9, 9)], {}),
            ("flip", [x, [dim, other]], {}),
            ("rot90", [x, r.randint(-1, 3), [dim, other]], {}),
            ("diagonal", [x, r.randint(-1, 1), dim, other], {}),
            (r.choice(["tril", "triu"]), [x, r.randint(-2, 2)], {}),
            ("repeat_interleave", [x, r.randint(1, 3), r.choice([dim, None])], {}),
            ("tile", [x, sizes(r, r.randint(1, 4), 1, 2)], {}),
            (r.choice(["chunk", "split"]), [x, r.randint(1, 4), dim], {}),
            ("narrow", [x, dim, r.randint(-size, -1), 1], {}),
            ("Tensor.unfold", [x, dim, r.randint(1, size), r.randint(1, 2)], {}),
            ("squeeze", [x.unsqueeze(0), r.choice([0, dim, [0, dim]])], {}),
            ("F.pixel_shuffle", [torch.randn(1, 8, *sizes(r, 2)), 2], {}),
            ("F.pixel_unshuffle", [torch.randn(1, 2, 6, 3 * size), 3], {}),
            ("F.unfold", [torch.randn(1, 2, 6, 7), sizes(r, 2, 1, 3), 2, 1, sizes(r, 2, 1, 2)], {}),
        ]
    )


@family
def indexing(r):
    x = torch.randn(sizes(r, r.randint(1, 3), 2, 5))
    dim = r.randrange(x.ndim)
    last = x.shape[dim] - 1
    places, listed = whole(x.shape, 0, last), whole([r.randint(1, 4)], 0, last)
    source, how = torch.randn(x.shape), r.choice(["sum", "prod", "amax", "amin", "mean"])
    return r.choice(
        [
            ("gather", [x, dim, places], {}),
            ("index_select", [x, dim, listed], {}),
            ("scatter", [x, dim, source.argsort(dim), source], {}),
            ("scatter_add", [x, dim, places, source], {}),
            ("scatter_reduce", [x, dim, places, source, how], {"include_self": flag(r)}),
            ("index_add", [x, dim, listed, source.index_select(dim, listed)], {}),
            ("masked_fill", [x, source > 0, r.choice([0, -torch.inf])], {}),
            ("F.embedding", [places, weight(last + 1, 5)], {}),
            ("F.one_hot", [places, last + 2], {}),
        ]
    )


@family
def product(r):
    b, m, k, n = sizes(r, 4, 1, 9)
    left, right = torch.randn(m, k), torch.randn(k, n)
    factors = {"alpha": r.choice([1, 0.5]), "beta": r.choice([0, 1, 2])}
    return r.choice(
        [
            ("matmul", [torch.randn(r.choice([(k,), (b, m, k), (2, 1, m, k)])), right], {}),
            ("matmul", [left, torch.randn(r.choice([(k,), (b, k, n)]))], {}),
            ("F.linear", [torch.randn(b, m, k), weight(n, k), weight(n)], {}),
            ("addmm", [torch.randn(n), left, right], factors),
            ("baddbmm", [torch.randn(m, 1), torch.randn(b, m, k), torch.randn(b, k, n)], factors),
            ("einsum", ["bmk,nk->nbm", torch.randn(b, m, k), right.T.contiguous()], {}),
            ("F.cosine_similarity", [left, torch.randn(m, k), r.randint(0, 1)], {}),
        ]
    )


@family
def sampling(r):
    x, grid = torch.randn(1, 2, *sizes(r, 2, 2)), torch.randn(1, *sizes(r, 2), 2)
    options = {"mode": r.choice(["bilinear", "nearest", "bicubic"]), "align_corners": flag(r)}
    options["padding_mode"] = r.choice(["zeros", "border", "reflection"])
    return "F.grid_sample", [x, grid], options


@family
def conversion(r):
    dtypes = [torch.float16, torch.bfloat16, torch.int32, torch.int8, torch.bool]
    x, dtype = torch.randn(sizes(r, 2)).clamp(-3, 3) * 40, r.choice(dtypes)
    if flag(r) and dtype is not torch.bfloat16:
        return "Tensor.type_as", [x, torch.zeros(1, dtype=dtype)], {}
    return "Tensor.to", [x, dtype], {}
