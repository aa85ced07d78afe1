"""The selection gives what a stable sort gives."""

import numpy as np
import pytest

from flashmem_tvm.ir.selection import JoinSelection, SelectParts
from tests.schedules.declared.launching import GPU, blank, each_target, launch, normal
from tests.vulkan.mode import ON_VULKAN


def check(logits, target=GPU, temperature=0.7, penalty=1.0, seen=()):
    logits, count = np.float32(logits), min(64, len(logits))
    kernel, is_seen = SelectParts(len(logits), count), np.zeros(len(logits) + 31 & ~31, bool)
    is_seen[list(seen)] = True
    words = np.packbits(is_seen, bitorder="little").view(np.uint32)[: len(seen) and None]
    operands = {
        "x": logits,
        "sampling": np.float32([1 / temperature, penalty]),
        "seen": words,
        "parts": blank(kernel.parts_bytes // 4),
        "y": blank(2 * count + 1),
    }
    launch(kernel, target, operands, seen_words=len(words))
    launch(JoinSelection(kernel), target, operands)
    tokens, values, mass = np.split(operands["y"], [count, 2 * count])
    penalised = np.where(logits > 0, logits / penalty, logits * penalty)
    logits = np.where(is_seen[: len(logits)], penalised, logits).astype(np.float64)
    best = np.lexsort((-np.nan_to_num(logits), ~np.isnan(logits)))[:count]
    np.testing.assert_array_equal(tokens.view(np.int32), best)
    np.testing.assert_allclose(values, logits[best], rtol=1e-6)
    with np.errstate(invalid="ignore"):
        weights = np.exp((logits[logits != -np.inf] - logits[best[0]]) / temperature)
    np.testing.assert_allclose(mass, weights.sum(), rtol=1e-5)


@each_target
@pytest.mark.parametrize("width", [37, 3071])
def test_a_small_vocabulary_is_ranked_with_its_penalty(width, target):
    check(3 * normal(width), target, penalty=1.3, seen=range(0, width, 3))


@each_target
@pytest.mark.parametrize("width", [5003, 262_208, 400_001])
def test_a_large_vocabulary_is_ranked_with_its_penalty(width, target):
    check(3 * normal(width), target, 2.0, 1.3, range(1, width, 2))


@each_target
def test_the_most_that_the_join_can_be_left_to_rank(target):
    """Each part's tokens all beat the next part's."""
    if ON_VULKAN and target.max_group_size < 128:
        pytest.skip("Mesa 22's lavapipe ends a work item's loops after 65,535 passes in all")
    tokens = np.arange(128 * 128)
    check(-(tokens // 4 % 128) - tokens / len(tokens), target)


@each_target
def test_the_most_that_a_part_can_be_left_to_rank(target):
    check(-(np.arange(3071) % 128), target)


SPECIAL = {
    "ties": lambda x: np.zeros_like(x),
    "few values": np.round,
    "signed zeros": lambda x: np.copysign(0, x),
    "rising": np.sort,
    "falling": lambda x: -np.sort(x),
    "mostly masked": lambda x: np.where(x > 8, x, -np.inf),
    "all masked": lambda x: x - np.inf,
    "infinite": lambda x: np.where(x > 8, np.inf, x),
    "nan": lambda x: np.where(abs(x) > 8, np.copysign(np.nan, x), x),
    "huge": lambda x: x * 1e37,
}


@pytest.mark.parametrize("width", [3071, 5003])
@pytest.mark.parametrize("name", SPECIAL)
def test_special_logits_are_ranked_with_ties_to_the_lower_token(name, width):
    check(SPECIAL[name](3 * normal(width)))


def test_the_lowest_temperature_leaves_all_the_weight_on_the_best():
    check(3 * normal(5003), temperature=1e-20)
