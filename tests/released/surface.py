"""Describes the documented Python functions and the command's flags, as JSON can hold them."""

import dataclasses
import importlib
import inspect
import pkgutil

import typer

from flashmem_tvm.cli import app

MODULES = ["", ".passes", ".frontends", ".rpc_tools", ".runtime"]
BACKEND = ["prepare", "run_model", "run_node", "supports_device"]


def documented_names():
    names = [f"flashmem_tvm.onnx_backend:{name}" for name in BACKEND]
    for module in (importlib.import_module(f"flashmem_tvm{each}") for each in MODULES):
        names += [f"{module.__name__}:{name}" for name in module.__all__]
    return names


def parameters(function):
    """The name, kind and default of each. A default of None means that there is none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe(name):
    """By member, its parameters. The function or constructor itself is ""."""
    found = pkgutil.resolve_name(name)
    if not inspect.isclass(found):
        return {"": parameters(found)}
    if dataclasses.is_dataclass(found):
        members = {field.name: [] for field in dataclasses.fields(found)}
    else:
        # Only an engine makes a model.
        is_made_by_users = "__init__" in vars(found) and found.__name__ != "Model"
        members = {"": parameters(found)} if is_made_by_users else {}
    for member, value in vars(found).items():
        if not member.startswith("_") and member not in ("from_json", *members):
            members[member] = parameters(value) if inspect.isfunction(value) else []
    return members


def flags():
    """By command and flag, whether it is required, and its default. Arguments go by position."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        found[name], position = {}, 0
        for each in command.params:
            is_argument = each.param_type_name == "argument"
            position += is_argument
            for flag in [str(position)] if is_argument else each.opts + each.secondary_opts:
                found[name][flag] = [each.required, str(each.default)]
    return found
