"""Schedules: mapping each kernel to work groups, by the first rule that applies to it."""

from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from flashmem_tvm.codegen.opencl import generate
from flashmem_tvm.codegen.targets import Target
from flashmem_tvm.ir.kernel import Kernel
from flashmem_tvm.package import program
from flashmem_tvm.schedules.code import Code
from flashmem_tvm.schedules.matmul import Matmul
from flashmem_tvm.schedules.pointwise import Pointwise
from flashmem_tvm.schedules.rows import Rows
from flashmem_tvm.schedules.rule import Rule, Setting

RULES: tuple[type[Rule], ...] = (Matmul, Rows, Pointwise)


@dataclass(frozen=True)
class Scheduled:
    """Its arguments are each input and then the output, with an offset each, then tile numbers."""

    function: tirx.PrimFunc
    code: program.Kernel
    groups: int


def rule_for(kernel: Kernel, target: Target) -> Rule:
    return next(rule for rule in RULES if rule.applies_to(kernel))(kernel, target)


def schedule(rule: Rule, setting: Setting) -> Scheduled:
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        code = Code(rule.kernel)
        rule.write(code, setting)
    function = builder.get()
    name, source = generate(function, code.group_size, rule.name)
    kernel = program.Kernel(name, source, code.group_size, code.local_bytes)
    return Scheduled(function, kernel, code.groups)
