import dataclasses
import random

import pytest

from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.profiling.capacity import capacities, held_out_error
from flashmem_tvm.profiling.estimates import ESTIMATES
from flashmem_tvm.profiling.profile import LaunchTimes, Traits, UnderLoad

BYTES_PER_MS = 1e6


def traits(name, operator_class, rng):
    return Traits(name, operator_class, rng.randint(8, 999), 128, 0, 10**7, rng.randint(1, 9) << 20)


def profile_with(slowdown, kernels=30):
    """Launches of 1 ms, which `slowdown(traits, share of the full load)` lengthens."""
    rng, launches = random.Random(0), []
    for number in range(kernels):
        own = traits(f"k{number}", OperatorClass(number % 3), rng)
        shares = [step / 20 for step in range(1, 21)]
        loaded = (
            UnderLoad(int(each * BYTES_PER_MS), (1 + slowdown(own, each)) * rng.gauss(1, 0.005))
            for each in shares
        )
        launches.append(LaunchTimes(own, 1.0, tuple(loaded)))
    return dataclasses.replace(ESTIMATES["mali-g78"], launches=tuple(launches))


def test_each_class_bears_load_up_to_its_threshold():
    profile, rng = profile_with(lambda _, share: 0.8 * share), random.Random(1)
    unseen = [(traits("new", each, rng), 1.0) for each in OperatorClass]
    contraction, elementwise, rows = capacities(profile, unseen, BYTES_PER_MS)
    assert contraction.size_bytes == pytest.approx(0.2 / 0.8 * BYTES_PER_MS, abs=0.07e6)
    assert (elementwise.size_bytes, rows.size_bytes) == (BYTES_PER_MS, 0)
    assert rows.slowdown_ms_per_byte == pytest.approx(0.8 / BYTES_PER_MS, rel=0.1)


def test_noise_alone_takes_no_capacity_from_a_softmax():
    launch = traits("new", OperatorClass.ROWS, random.Random(1)), 1.0
    (found,) = capacities(profile_with(lambda *_: 0), [launch], BYTES_PER_MS)
    assert (found.size_bytes, found.slowdown_ms_per_byte) == (BYTES_PER_MS, 0)


def test_the_error_is_taken_on_kernels_that_the_model_has_not_seen():
    lawful = held_out_error(profile_with(lambda own, share: share * own.traffic_bytes / 1e7))
    assert lawful.kernels == 30 and lawful.error < 0.05 < 0.15 < lawful.error_without_model
    # Nothing predicts this slowdown, though a model could learn each kernel's by heart.
    lawless = held_out_error(profile_with(lambda own, _: random.Random(own.kernel).random()))
    assert lawless.error > 0.15
    assert held_out_error(profile_with(lambda *_: 0, kernels=1)) is None
