"""From scheduled TIR to OpenCL C, through TVM's code generator."""

import hashlib
import re

import tvm
from tvm import ir, tirx

from flashmem_tvm.codegen.targets import Target

# TVM's texture type is an image array, but phones view buffers only as plain 2D images, so
# `generate` changes the type and this prelude takes the place of TVM's READ_IMAGEF.
_PRELUDE = """\
#define READ_IMAGEF(image, sampler, at) read_imagef(image, sampler, (at).xy)
#define PACK4(a, b, c, d) ((float4)(a, b, c, d))
#define ADD_PRODUCTS(sum, v, a, b, c, d) (sum + (v).x * a + (v).y * b + (v).z * c + (v).w * d)
#define CHOOSE(condition, yes, no) ((condition) ? (yes) : (no))
#define MAX_OR_NAN(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define MIN_OR_NAN(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define LOAD_HALF(p, at) vload_half(at, (const __global half*)(p))
#define LOAD_HALF4(p, at) vloada_half4(at, (const __global half*)(p))
#define STORE_HALF(p, at, value) vstore_half_rte(value, at, (__global half*)(p))
#define STORE_HALF4(p, at, value) vstorea_half4_rte(value, at, (__global half*)(p))
"""
# The runtime looks for this line, to refuse a device that lacks the extension.
_HALF_ARITHMETIC = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"
_TARGET = tvm.target.Target("opencl")
_PLACEHOLDER = "flashmem_kernel"


def prelude(target: Target) -> str:
    """What must come before the kernels' sources."""
    return _HALF_ARITHMETIC * target.half_arithmetic + _PRELUDE


def loop_name(unroll: int | None) -> str:
    """TVM writes no pragmas in OpenCL, so `generate` takes a loop's from its variable's name."""
    return "step" if unroll is None else f"step_by{unroll}"


def generate(function: tirx.PrimFunc, group_size: int, prefix: str) -> tuple[str, str]:
    """A kernel's name and source. The name comes from the code, so the cache holds it once."""
    attributes = {
        "global_symbol": _PLACEHOLDER,
        "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH),
        "target": _TARGET,
        "tirx.noalias": True,
    }
    module = tirx.transform.LowerIntrin()(
        tvm.IRModule({_PLACEHOLDER: function.with_attr(attributes)})
    )
    source = tvm.get_global_func("target.build.opencl")(module, _TARGET).inspect_source()
    source = source[source.rindex("__kernel ") :].strip() + "\n"
    # The compiler must leave enough registers for a whole group, and does better knowing its size.
    size = f"__attribute__((reqd_work_group_size({group_size}, 1, 1)))"
    source = source.replace("__kernel ", f"__kernel {size}\n").replace(
        "image2d_array_t", "image2d_t"
    )
    # Every read is in range, and a border costs time on some GPUs.
    source = re.sub(r"\bCLK_ADDRESS_CLAMP\b", "CLK_ADDRESS_NONE", source)
    source = re.sub(r"( *)for \(int step_by(\d+)", r"\1#pragma unroll \2\n\g<0>", source)
    name = f"{prefix}_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    return name, source.replace(_PLACEHOLDER, name)
