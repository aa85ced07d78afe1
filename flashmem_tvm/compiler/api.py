"""`flashmem.compile`: which route a model takes, and the entries that its arguments ask for."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from flashmem_tvm.compiler.graphs import compile_graphs
from flashmem_tvm.compiler.language import compile_language_model
from flashmem_tvm.compiler.options import Options, token_count
from flashmem_tvm.compiler.packaging import Compiled
from flashmem_tvm.compiler.pair import compile_pair
from flashmem_tvm.errors import Error
from flashmem_tvm.frontends import Graph, load_model
from flashmem_tvm.frontends.inputs import Inputs
from flashmem_tvm.frontends.language import is_language_model, read_language_model
from flashmem_tvm.frontends.model_file import model_format
from flashmem_tvm.frontends.onnx_format.wire import external_files
from flashmem_tvm.frontends.pair import Entries, find_pair, import_pair, is_pair
from flashmem_tvm.frontends.shapes import Given, checked_shape, size_text
from flashmem_tvm.frontends.tflite_format.signatures import import_entries
from flashmem_tvm.ir.declared import CacheType
from flashmem_tvm.support.atomic import FilePath, atomic_write, refuse_overwriting
from flashmem_tvm.support.faults import explaining_faults
from flashmem_tvm.support.progress import Progress


def compile(
    model: Any,
    output: str | os.PathLike[str],
    *,
    shapes: Given | Sequence[Given] | None = None,
    values: Mapping[str, Any] | None = None,
    max_extent: int | None = None,
    max_length: int | None = None,
    cache: str | None = None,
    chunk: int | None = None,
    signature: str | Sequence[str] | None = None,
    example_inputs: Any = None,
    weights: str = "source",
    activations: str = "fp32",
    arithmetic: str = "fp32",
    storage: str = "texture",
    target: str = "gpu",
    api: str = "opencl",
    page_size: int | str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    profile: str | os.PathLike[str] | None = None,
    budget: int | str | None = None,
    goal: str = "cold",
    progress: Progress | None = None,
) -> None:
    """Compile a model into the package `output`, which is replaced only if all goes well.

    `shapes` gives a number or a `range` for each input size that the model leaves open; a list of
    them gives an entry point for each. `values` makes inputs constants. `max_extent` bounds a size
    that depends on values and has no bound of its own. `signature` chooses one or more of a TFLite
    file's, which otherwise all become entry points.
    A language model is a GGUF file, a checkpoint's folder or "hf:ORG/NAME". Its `cache`, which is
    "fp32", "fp16" or "int8", holds `max_length` tokens, and a prompt goes `chunk` tokens at a time.
    A folder with an ONNX encoder and its decoder takes `cache` and `max_length` too.
    `max_length` also keeps an ONNX decoder's cache on the device, and `cache` then applies to it.
    `weights` is "source", "fp16", "int8", "int6", "int5" or "int4". `activations` and `arithmetic`
    are "fp32" or "fp16", and a language model's `arithmetic` may be "int8". `storage` is "texture"
    or "buffer". Smaller pages lower the smallest budget; larger ones need fewer launches.
    `api` is "opencl", "vulkan" or "both". `tuning` is a folder that `flashmem tune` wrote.
    `profile` is a file that `flashmem profile` wrote, or an estimate's name; kernels are then
    adapted to that device, and the package is planned for `budget` and `goal`, "cold" or
    "repeated". `progress` is called with (step, done, total).
    """
    options = Options.parse(
        weights, storage, target, page_size, activations, arithmetic, cache, chunk, api
    )
    for_one_graph = {
        "values": values or None,
        "signature": signature or None,
        "example_inputs": example_inputs,
        "profile": profile,
        "budget": budget,
        "goal": None if goal == "cold" else goal,
    }
    if is_pair(model):
        _refuse_given(for_one_graph | {"chunk": chunk}, "a model with an encoder")
        refuse_overwriting([output], files_read(model, tuning, profile))
        with explaining_faults("reading the model"):
            entries = _load_pair(model, shapes, max_extent, max_length, options.cache)
        with explaining_faults("compiling"), atomic_write(output) as file:
            compile_pair(model, entries, file, options, tuning, progress)
        return
    if is_language_model(model):
        for_graphs = {
            "shapes": shapes if any(_variants(shapes)) else None,
            "max_extent": max_extent,
            "activations": None if activations == "fp32" else activations,
            "tuning": tuning,
        }
        _refuse_given(for_graphs | for_one_graph, "a GGUF file or a checkpoint")
        with explaining_faults("reading the model"):
            found = read_language_model(model)
        refuse_overwriting([output], found.files)
        with explaining_faults("compiling"), atomic_write(output) as file:
            compile_language_model(found, file, options, max_length, progress)
        return
    if chunk is not None:
        raise Error(
            "the option chunk is only for a GGUF file or a checkpoint; give an ONNX decoder's "
            f"tokens a range instead, such as --shape input_ids=1x1..{chunk}"
        )
    refuse_overwriting([output], files_read(model, tuning, profile))
    if profile is None and (budget is not None or goal != "cold"):
        raise Error(
            "a budget and a goal are for planning, which needs a profile too; without one, "
            "give the budget when you load the package"
        )
    load: Callable[[], dict[str, Graph]] = functools.partial(
        load_entries,
        model,
        shapes,
        example_inputs,
        max_length,
        values=values,
        max_extent=max_extent,
        signature=signature,
        cache=options.cache,
    )
    load = explaining_faults("reading the model")(load)
    if profile is None:
        graphs = load()
        with explaining_faults("compiling"), atomic_write(output) as file:
            compile_graphs(graphs, file, options, tuning, progress)
        return

    # Only a compile for a profile needs the planner.
    from flashmem_tvm.planner.adapt import brief_for, compile_for_profile

    brief, graphs = brief_for(profile, budget, goal), load()

    def build(file: BinaryIO, split: Collection[str]) -> Compiled:
        own = dataclasses.replace(options, split_weights=frozenset(split))
        return compile_graphs(graphs, file, own, tuning, progress)

    with explaining_faults("compiling"):
        compile_for_profile(build, output, brief, progress)


def _load_pair(
    model: FilePath,
    shapes: Given | Sequence[Given] | None,
    max_extent: int | None,
    max_length: int | None,
    cache: CacheType | None,
) -> Entries:
    first, *others = _variants(shapes)
    if others:
        raise Error("an encoder takes one shape for each input; give a range, such as 1x1..512")
    length = None if max_length is None else token_count(max_length, "max_length", least=2)
    return import_pair(model, Inputs(first, {}, max_extent, length, cache))


def _refuse_given(options: Mapping[str, object], what: str) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise Error(f"the option {given[0]} does not apply to {what}; compile without it")


def files_read(model: Any, tuning: FilePath | None, profile: FilePath | None) -> Iterator[FilePath]:
    """What a compile must not write over."""
    yield from filter(None, (tuning, profile))
    if tuning is not None:
        yield from Path(tuning).glob("*.jsonl")
    if is_pair(model):
        folder, *models = dataclasses.astuple(find_pair(model))
        yield from folder.glob("*.json")
        yield from (each for path in models for each in files_read(path, None, None))
    elif isinstance(model, str | os.PathLike):
        yield model
        if model_format(Path(model).absolute()) == "onnx":
            yield from external_files(Path(model).absolute())


def load_entries(
    model: Any,
    shapes: Given | Sequence[Given] | None = None,
    example_inputs: Any = None,
    max_length: int | None = None,
    *,
    values: Mapping[str, Any] | None = None,
    max_extent: int | None = None,
    signature: str | Sequence[str] | None = None,
    cache: CacheType | None = None,
) -> dict[str, Graph]:
    """A graph for each entry point, by its name."""
    if is_pair(model):
        return _load_pair(model, shapes, max_extent, max_length, cache).graphs
    if is_language_model(model):
        raise Error(
            f"{model} is a language model, whose kernels have no settings to tune; "
            "compile it as it is"
        )
    if cache is not None and max_length is None:
        raise Error(
            "the option cache is only for a language model, or for an ONNX decoder with a maximum "
            "length; give --max-length too, or compile without it"
        )
    variants = _variants(shapes)
    entries = _named_entries(variants)
    if len(entries) == 1:
        entries = {"main": variants[0]}
    chosen = _as_list(signature, str)
    if isinstance(model, str | os.PathLike) and model_format(Path(model).absolute()) == "tflite":
        if example_inputs is None and max_length is None:
            values = {} if values is None else values
            given = {name: Inputs(each, values, max_extent) for name, each in entries.items()}
            return import_entries(Path(model).absolute(), given, chosen)
    elif chosen:
        raise Error("only a .tflite file has signatures; compile this model without choosing one")
    return {
        name: load_model(
            model,
            each,
            example_inputs,
            max_length,
            values=values,
            max_extent=max_extent,
            cache=cache,
            siblings=variants,
        )
        for name, each in entries.items()
    }


def _as_list(given: Any, kind: type) -> list[Any]:
    """Of an argument that is None, one of a `kind`, or several."""
    if isinstance(given, Iterable) and not isinstance(given, kind):
        return list(given)
    return [] if given is None else [given]


def _variants(shapes: Given | Sequence[Given] | None) -> list[Given]:
    """The shapes of each entry."""
    variants = _as_list(shapes, Mapping) or [{}]
    if not all(isinstance(each, Mapping) for each in variants):
        raise Error(f"cannot read the shapes {shapes!r}; write them like {{'input_ids': (1, 128)}}")
    return variants


def _named_entries(variants: Sequence[Given]) -> dict[str, Given]:
    """A name lists the shapes; with the inputs' names too, if another entry has it without them."""
    entries: dict[str, Given] = {}
    for shapes in variants:
        texts = _shape_texts(shapes)
        name = ",".join(texts.values())
        if name in entries and _shape_texts(entries[name]) != texts:
            name = ",".join(map("=".join, sorted(texts.items())))
        entries.setdefault(name, shapes)
    return entries


def _shape_texts(shapes: Given) -> dict[str, str]:
    return {n: "x".join(map(size_text, checked_shape(n, each))) for n, each in shapes.items()}
