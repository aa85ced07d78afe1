"""What a language model's package holds, and what its options change."""

import subprocess
import sys

import pytest

import flashmem_tvm as flashmem
from flashmem_tvm.package.file import read_program
from tests.frontends.language import tiny, tiny_gguf

VOCABULARY = 8192


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Tied, and its vocabulary is most of it."""
    folder = tmp_path_factory.mktemp("language")
    tiny.checkpoint(folder, dtype="bfloat16", vocab_size=VOCABULARY)
    return folder


def compiled(model, folder, **options):
    flashmem.compile(model, folder / "m.fmem", **options)
    return flashmem.inspect(folder / "m.fmem")


@pytest.mark.parametrize("kind", [None, "Q4_0", "Q8_0"])
def test_weights_keep_their_size_and_are_stored_once(folder, kind, tmp_path):
    source = folder / "model.safetensors"
    source = tiny_gguf.convert(folder, tmp_path / "m.gguf", kind) if kind else source
    info, size_bytes = compiled(source, tmp_path), source.stat().st_size
    # Rows as short as these are padded by up to a third.
    assert 0.95 * size_bytes < info.weight_bytes < 1.35 * size_bytes
    pages = read_program(tmp_path / "m.fmem").pages
    assert sum(page.size_bytes for page in pages) < 1.1 * info.weight_bytes


@pytest.mark.opencl
def test_each_option_lowers_the_smallest_budget(folder, tmp_path):
    least = compiled(folder, tmp_path).min_budget_bytes
    for option in ({"chunk": 8}, {"max_length": 32}, {"cache": "int8"}, {"page_size": "64KiB"}):
        assert compiled(folder, tmp_path, **option).min_budget_bytes < least, option


def test_a_windowed_layer_keeps_only_its_window(tmp_path):
    tiny.checkpoint(tmp_path, "mistral")
    assert len({compiled(tmp_path, tmp_path, max_length=n).state_bytes for n in (64, 256)}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"ids": (1, 4)}}, "shapes"),
        ({"shapes": 4}, "shapes"),
        ({"activations": "fp16"}, "activations"),
        ({"cache": "int4"}, "fp32"),
        ({"chunk": 0}, "chunk"),
        ({"max_length": 1}, "max_length"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(folder, options, message, tmp_path):
    with pytest.raises(flashmem.Error, match=message):
        compiled(folder, tmp_path, **options)


def test_the_output_cannot_replace_the_model(folder):
    with pytest.raises(flashmem.Error, match="safetensors"):
        flashmem.compile(folder, folder / "model.safetensors")


def test_a_compile_needs_no_pytorch(folder, tmp_path):
    command = [sys.executable, "-m", "flashmem_tvm", "compile", folder, "-o", tmp_path / "m.fmem"]
    subprocess.run(command, check=True)  # See `children_lack_torch`.
    assert flashmem.inspect(tmp_path / "m.fmem").state_bytes > 0
