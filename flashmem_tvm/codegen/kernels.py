"""A scheduled function as a package's kernel, for each API that its target has."""

import hashlib

from tvm import tirx

from flashmem_tvm.codegen.opencl import source_of
from flashmem_tvm.codegen.operations import lower_operations
from flashmem_tvm.codegen.spirv.printer import shader_of
from flashmem_tvm.codegen.targets import Api, Target
from flashmem_tvm.package.program import Kernel


def generate(
    function: tirx.PrimFunc, target: Target, prefix: str, group_size: int, local_bytes: int
) -> Kernel:
    """The name comes from the code, so a package and the cache hold equal kernels once."""
    lowered = function.with_body(lower_operations(function.body))
    head, rest = (
        source_of(lowered, group_size, target) if target.api is not Api.VULKAN else ("", "")
    )
    shader = (
        b"" if target.api is Api.OPENCL else shader_of(lowered, group_size, target.capabilities)
    )
    name = f"{prefix}_{hashlib.sha256((head + rest).encode() or shader).hexdigest()[:12]}"
    return Kernel(name, head and head + name + rest, group_size, local_bytes, shader)
