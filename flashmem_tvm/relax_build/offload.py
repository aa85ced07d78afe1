"""`flashmem.transform`: compiles a module's functions, and leaves calls to our executor."""

import functools
import secrets
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import tvm
from tvm import ir, relax, tirx

from flashmem_tvm.compiler.api import files_read
from flashmem_tvm.compiler.graphs import compile_graphs
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.errors import Error
from flashmem_tvm.frontends.shapes import Given
from flashmem_tvm.package.file import read_program
from flashmem_tvm.profiling.budgets import budget_remedy
from flashmem_tvm.relax_build import external
from flashmem_tvm.relax_build.checks import check_function, check_interface
from flashmem_tvm.relax_build.params import Params, bind_params
from flashmem_tvm.relax_build.to_graph import leaf_types, leaves, nested, to_graph
from flashmem_tvm.runtime import inspect
from flashmem_tvm.runtime.engine import budget_in_bytes, device_choice
from flashmem_tvm.runtime.toolchain import MAX_LINKED_BYTES
from flashmem_tvm.support.atomic import FilePath, atomic_write, refuse_overwriting
from flashmem_tvm.support.faults import explaining_faults
from flashmem_tvm.support.wording import listed

_OFFLOADED = "flashmem.offloaded"


def transform(
    budget: str | float | None = None,
    params: Params | None = None,
    weights: str = "source",
    storage: str = "texture",
    target: str = "gpu",
    page_size: int | str | None = None,
    tuning: FilePath | None = None,
    device: str | int | None = None,
    *,
    activations: str = "fp32",
    arithmetic: str = "fp32",
    api: str = "opencl",
    functions: Sequence[str] | None = None,
    side_file: FilePath | None = None,
    shapes: Given | None = None,
) -> tvm.transform.Pass:
    """A module pass after which `relax.build(module, "llvm")` runs on the GPU within `budget`.

    Weights are the module's constants and the parameters that `params` gives, by name or as
    `relax.frontend.detach_params` lists them; those parameters leave the signature. `functions`
    are the ones to compile, by default every public one. They share the budget. The weights are
    linked into an exported library, unless `side_file` names a package to write and ship beside
    it. `shapes` gives ranges to symbolic sizes, by parameter. The other options are those of
    `flashmem.compile` and `flashmem.load`.
    """
    if isinstance(budget, tvm.IRModule):
        raise Error("transform makes a pass; apply it as flashmem.transform(budget=...)(module)")
    options = Options.parse(weights, storage, target, page_size, activations, arithmetic, api=api)
    engine = external.EngineOptions(budget_in_bytes(budget), *device_choice(device))

    @tvm.transform.module_pass(opt_level=0, name="flashmem.transform")
    @explaining_faults("flashmem.transform")
    def offload(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        refuse_overwriting([side_file], files_read(None, tuning, None))
        chosen = {name: _inlined(module, name) for name in _choose(module, functions)}
        for name, function in chosen.items():
            check_function(name, function)
        bound = bind_params(chosen, params)
        for name, function in chosen.items():
            check_interface(name, function, bound[name])
        known = {each.name for function in chosen.values() for each in function.params}
        if strangers := [name for name in shapes or () if name not in known]:
            raise Error(f"shapes has {strangers[0]!r}; choose from {listed(sorted(known))}")
        graphs = {
            name: to_graph(module, each, bound[name], shapes or {}) for name, each in chosen.items()
        }

        linked = side_file is None
        package = _temporary_package() if side_file is None else Path(side_file).absolute()
        # The caller's context may turn off passes that ours rely on, or print each of them.
        with atomic_write(package) as file, tvm.transform.PassContext():
            compile_graphs(graphs, file, options, tuning)
            file.flush()
            _check_package(Path(file.name), engine.budget_bytes, linked)
        attached = external.attach(package, len(graphs), engine, linked)

        result = module.clone()
        for entry, (name, function) in enumerate(chosen.items()):
            result[name] = _caller(function, bound[name], attached.function_name(entry))
        result[f"{attached.symbol}_host"] = _host_function(f"{attached.symbol}_host")
        earlier = list(module.get_attr("external_mods") or [])
        result = relax.transform.DeadCodeElimination(list(chosen))(result)
        return result.with_attr("external_mods", [*earlier, *attached.modules])

    return offload


def _choose(module: tvm.IRModule, names: Sequence[str] | None) -> list[str]:
    attributes = {
        variable.name_hint: dict(function.attrs.items())
        for variable, function in module.functions_items()
        if isinstance(function, relax.Function) and _OFFLOADED not in function.attrs
    }
    if names is None:
        names = [
            name for name, its in attributes.items() if "global_symbol" in its or name == "main"
        ]
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not names:
        raise Error(
            "the module has no public Relax function left to compile; "
            "apply flashmem.transform once, to a module with a main function"
        )
    if unknown := [name for name in names if name not in attributes]:
        raise Error(
            f"the module has no Relax function {unknown[0]!r} to compile; "
            f"choose from {', '.join(attributes) or 'a module that has one'}"
        )
    return sorted(names, key=lambda name: name != "main")


def _inlined(module: tvm.IRModule, name: str) -> relax.Function:
    """A function with the Relax functions that it calls written out. Recursive calls remain."""
    recursive = {each for group in relax.analysis.detect_recursion(module) for each in group}
    callees = {
        variable: function
        for variable, function in module.functions_items()
        if isinstance(function, relax.Function) and variable not in recursive
    }
    return module[name].inline_functions(callees)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Removed at exit, with the packages of any executors that are still alive."""
    return tempfile.TemporaryDirectory(prefix="flashmem-", ignore_cleanup_errors=True)


def _temporary_package() -> Path:
    return Path(_temporary_folder().name, f"{secrets.token_hex(8)}.fmem")


def _check_package(package: Path, budget_bytes: int, linked: bool) -> None:
    needed_bytes, size_bytes = inspect(package).min_budget_bytes, package.stat().st_size
    if 0 < budget_bytes < needed_bytes:
        raise Error(
            f"a budget of {budget_bytes} bytes is too small for this module: it needs at least "
            f"{needed_bytes} ({needed_bytes / (1 << 20):.1f} MiB); "
            + budget_remedy(read_program(package), needed_bytes - budget_bytes)
        )
    if linked and size_bytes > MAX_LINKED_BYTES:
        raise Error(
            f"the package has {size_bytes >> 20} MiB, and a library can hold "
            f"{MAX_LINKED_BYTES >> 20} MiB; give side_file='model.fmem', and ship that "
            "file beside the library"
        )


def _host_function(name: str) -> tirx.PrimFunc:
    """Does nothing. With no TIR, TVM forgets the build's target and exports for this machine."""
    function = tirx.PrimFunc([], tirx.Evaluate(tirx.const(0, "int32")))
    return function.with_attr({"global_symbol": name, "tirx.is_host_func": True})


def _caller(function: relax.Function, weights: Collection[ir.Var], callee: str) -> relax.Function:
    """`function` without its weights, and with one call to the executor as its body."""
    builder, returned = relax.BlockBuilder(), function.body.body.ty
    inputs = [relax.Var(each.name, each.ty) for each in function.params if each not in weights]
    with builder.function("caller", inputs, private=True):
        with builder.dataflow():
            tensors = ir.Tuple([leaf for each in inputs for leaf in leaves(each, builder)])
            results = builder.emit(relax.call_dps_packed(callee, tensors, leaf_types(returned)))
            output = builder.emit_output(nested(returned, leaves(results, builder)))
        builder.emit_func_output(output)
    kept = {key: x for key, x in function.attrs.items() if key not in ("num_input", "params")}
    return builder.get()["caller"].with_attr(kept | {_OFFLOADED: True})
