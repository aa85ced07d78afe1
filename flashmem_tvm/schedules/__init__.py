"""Schedules: mapping each kernel to work groups, by the rule for its kind."""

from dataclasses import dataclass

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from flashmem_tvm.codegen.kernels import generate
from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir.expr import substitute
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.ir.size_vars import sizes_in
from flashmem_tvm.ir.sizes import Extent, Size
from flashmem_tvm.package import program
from flashmem_tvm.schedules.code import Code
from flashmem_tvm.schedules.graph_attention import Attention
from flashmem_tvm.schedules.matmul import Matmul
from flashmem_tvm.schedules.pointwise import Pointwise
from flashmem_tvm.schedules.rows import Rows
from flashmem_tvm.schedules.rule import Rule, Setting

RULES: tuple[type[Rule], ...] = (Matmul, Rows, Pointwise, Attention)


@dataclass(frozen=True)
class Scheduled:
    """`lowering.convention` says how to launch it. `sizes` are its last arguments."""

    kernel: Kernel
    function: tirx.PrimFunc
    code: program.Kernel
    groups: Extent
    sizes: tuple[Size, ...]
    operator_class: program.OperatorClass
    target: Target
    viewed: tuple[int, ...] = ()  # inputs that must lie in the arena, and are read through a view


def rule_for(kernel: Kernel, target: Target) -> Rule:
    return next(rule for rule in RULES if rule.kind is kernel.kind)(kernel, target)


def schedule(rule: Rule, setting: Setting) -> Scheduled:
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        code = Code(rule.kernel, rule.viewed(setting))
        rule.write(code, setting)
    written = builder.get()
    body = code.with_plain_divisions(written.body, multiplies=rule.target.is_phone)
    # Sizes are named by their places, so kernels that differ only in them share their code.
    sizes = sizes_in(body)
    arguments = {each: ir.Var("size", "int32") for each in sizes}
    body = substitute(body, arguments) if sizes else body
    function = tirx.PrimFunc([*written.params, *arguments.values()], body, attrs=written.attrs)
    kernel = generate(function, rule.target, rule.name, code.group_size, code.local_bytes)
    return Scheduled(
        rule.kernel,
        function,
        kernel,
        code.groups,
        tuple(sizes.values()),
        rule.operator_class(),
        rule.target,
        rule.viewed(setting),
    )
