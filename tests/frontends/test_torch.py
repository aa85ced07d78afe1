"""PyTorch modules, programs and .pt2 files, against PyTorch itself."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

import flashmem_tvm as flashmem
from flashmem_tvm import Error
from flashmem_tvm.frontends import load_model
from flashmem_tvm.tools.check.reference import run_reference
from tests.frontends.harness import assert_close, floats, ints, run_on_device, run_on_host

INPUTS = {"ids": ints(3, 9, 1, 4).reshape(1, 4), "extra": floats(1, 4, 16)}
TENSORS = {name: torch.tensor(array) for name, array in INPUTS.items()}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)

    def forward(self, ids, extra, scale=2.0):
        hidden = self.layer(self.table(ids) * scale + extra)
        return {"logits": hidden @ self.table.weight.T, "mean": hidden.mean(1)}


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    return Tagger().eval()


@pytest.fixture(scope="module")
def expected(tagger):
    return {name: x.detach().numpy() for name, x in tagger(**TENSORS).items()}


def test_module_runs_on_the_device_under_its_own_names(tagger, expected, tmp_path, capfd):
    assert_close(run_on_device(tagger, INPUTS, tmp_path, example_inputs=INPUTS), expected, 1e-4)
    assert capfd.readouterr().out == ""


def test_weights_are_read_from_the_module_in_place(tagger):
    graph = load_model(tagger, example_inputs=tuple(TENSORS.values()))
    table = tagger.table.weight.detach().numpy()
    assert sum(np.shares_memory(weight.read(), table) for weight in graph.weights.values()) == 1


def test_saved_program_and_its_reference_agree_with_the_module(tagger, expected, tmp_path):
    path = tmp_path / "tagger.pt2"
    torch.export.save(torch.export.export(tagger, (*TENSORS.values(), 2.0)), path)
    assert_close(run_on_host(load_model(path), INPUTS), expected)
    assert_close(run_reference(path, INPUTS), expected)


def test_dynamic_size_of_a_program_is_fixed_by_shapes():
    module = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.SiLU()).eval()
    sizes = [{2: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(module, (torch.zeros(1, 3, 8),), dynamic_shapes=sizes)
    with pytest.raises(Error, match="--shape input=1x3xN"):
        load_model(program)
    x = floats(1, 3, 13)
    outputs = run_on_host(load_model(program, {"input": x.shape}), {"input": x})
    assert_close(outputs, {"output": module(torch.tensor(x)).detach().numpy()})


def test_results_in_a_tuple_are_numbered():
    module, x = nn.MaxPool1d(2, return_indices=True), floats(1, 1, 6)
    wanted = {f"output_{i}": y.numpy() for i, y in enumerate(module(torch.tensor(x)))}
    assert_close(run_on_host(load_model(module, example_inputs=x), {"input": x}), wanted)


class Repeating(nn.Module):
    def forward(self, x):
        y = x * 2
        return {"last": y, "hidden": (x, y, None, x)}


def test_a_tensor_that_is_returned_twice_has_both_names(tmp_path):
    x = floats(2, 3)
    actual = run_on_device(Repeating(), {"x": x}, tmp_path, example_inputs=x)
    assert_close(actual, {"last": x * 2, "hidden_0": x, "hidden_1": x * 2, "hidden_3": x})


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


def test_module_that_draws_random_numbers_takes_a_seed(tmp_path):
    x = floats(4096)
    outputs = run_on_device(Noisy(), {"x": x, "flashmem_seed": 7}, tmp_path, example_inputs=x)
    np.testing.assert_allclose(np.sort(outputs["output"] - x), np.linspace(0, 1, x.size), atol=0.04)


class Resizing(nn.Module):
    def forward(self, x):
        resize = nn.functional.interpolate
        return resize(x, 22), resize(x, scale_factor=1.5, mode="nearest-exact")


def test_nearest_resize_takes_pytorchs_pixel_at_any_size_of_a_run(tmp_path):
    path, shapes = tmp_path / "resize.fmem", {"x": (1, 1, range(2, 65))}
    flashmem.compile(Resizing(), path, shapes=shapes, example_inputs=floats(1, 1, 8))
    with flashmem.load(path) as model:
        for size in range(2, 65):
            x = floats(1, 1, size)
            wanted = {f"output_{i}": y.numpy() for i, y in enumerate(Resizing()(torch.tensor(x)))}
            assert_close(model.run({"x": x}), wanted, 0)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (nn.Linear(2, 2), None, "example_inputs="),
        (nn.Dropout(), floats(2), r"eval\(\)"),
        (Branching(), floats(2), "cannot trace"),
        (Counting(), floats(2), "changes total in place"),
    ],
)
def test_module_that_cannot_be_compiled_says_why(module, example, message):
    with pytest.raises(Error, match=message):
        load_model(module, example_inputs=example)


def test_damaged_program_file_is_named(tmp_path):
    (tmp_path / "model.pt2").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(Error, match=r"cannot load .*model\.pt2"):
        load_model(tmp_path / "model.pt2")


def test_missing_extra_says_how_to_install_it(tmp_path, monkeypatch):
    (tmp_path / "model.pt2").write_bytes(b"PK\x03\x04")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(Error, match=r"pip install 'flashmem-tvm\[torch\]'"):
        load_model(tmp_path / "model.pt2")
