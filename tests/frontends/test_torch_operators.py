"""Single operators over random sizes and attributes, against PyTorch. `make explore` tries more."""

import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.frontends.harness import run_on_device
from tests.frontends.torch_cases import FAMILIES, function

# Exporting has a fixed cost, so each model holds one operator of every family.
ROUNDS = max(int(os.environ.get("FLASHMEM_EXAMPLES", "0")) // 10, 1)


class Operators(nn.Module):
    """Operators side by side. Results are named after their cases."""

    def __init__(self, cases):
        super().__init__()
        self.cases, self.inputs, self.weights = cases, {}, nn.ParameterDict()
        for case, (_, operands, _) in cases.items():
            for at, x in enumerate(operands):
                if torch.is_tensor(x):
                    home = self.weights if isinstance(x, nn.Parameter) else self.inputs
                    home[f"{case}_{at}"] = x

    def forward(self, x):
        tensors, results = {**x, **self.weights}, {}
        for case, (name, operands, options) in self.cases.items():
            given = [tensors.get(f"{case}_{at}", each) for at, each in enumerate(operands)]
            for at, y in enumerate(tree_leaves(function(name)(*given, **options))):
                results[f"{case}_{at}"] = y
        return results


def drawn(name, seed):
    torch.manual_seed(seed)
    return FAMILIES[name](random.Random(f"{name} {seed}"))


def described(case):
    name, operands, options = case
    return name, [(x.dtype, *x.shape) if torch.is_tensor(x) else x for x in operands], options


def mismatches(cases, run):
    module = Operators(cases).eval()
    actual = run(module, {f"x_{name}": x.numpy() for name, x in module.inputs.items()})
    found = []
    for name, y in module(module.inputs).items():
        wanted = (y.float() if y.dtype == torch.bfloat16 else y).numpy()
        try:
            if wanted.dtype.kind == "f":
                largest = np.abs(wanted[np.abs(wanted) < 1e30]).max(initial=1)
                np.testing.assert_allclose(actual[name], wanted, 1e-5, 2e-5 * largest, strict=True)
            else:
                np.testing.assert_array_equal(actual[name], wanted, strict=True)
        except AssertionError as mismatch:
            found.append(
                (described(cases[name.rpartition("_")[0]]), " ".join(str(mismatch).split())[:200])
            )
    return found


def on_device(folder):
    return lambda module, inputs: run_on_device(
        module, inputs, folder, example_inputs=(module.inputs,)
    )


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_operators_match_pytorch(seed, tmp_path):
    assert mismatches({name: drawn(name, seed) for name in FAMILIES}, on_device(tmp_path)) == []
