"""Load capacity: how much may arrive on the device during a launch, and how much that slows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flashmem_tvm.package.program import OperatorClass
from flashmem_tvm.profiling.profile import LaunchTimes, Profile, Traits
from flashmem_tvm.support.extras import require

# The paper's limits on how much longer a launch may take.
THRESHOLDS = {
    OperatorClass.ELEMENTWISE: 3.0,
    OperatorClass.CONTRACTION: 0.2,
    OperatorClass.ROWS: 0.0,
}
# Timings vary by this much, so a smaller slowdown counts as none. Otherwise nothing meets 0%.
_NOISE = 0.02
_LOAD_SHARES = np.arange(1, 17) / 16
_FOLDS = 5


@dataclass(frozen=True)
class Capacity:
    size_bytes: float
    slowdown_ms_per_byte: float


@dataclass(frozen=True)
class ModelError:
    """Mean relative errors of time under load, each kernel predicted by a model that lacks it."""

    kernels: int
    samples: int
    error: float
    error_without_model: float  # of taking the time alone for the time under load


def capacities(
    profile: Profile, launches: Sequence[tuple[Traits, float]], bytes_per_ms: float
) -> list[Capacity]:
    """For launches and their times alone, when pages arrive at `bytes_per_ms`."""
    if not launches:
        return []
    loads = np.outer([alone_ms * bytes_per_ms for _, alone_ms in launches], _LOAD_SHARES)
    if sampled := [loaded.added_bytes for each in profile.launches for loaded in each.under_load]:
        # Trees cannot extrapolate, so beyond the largest sample a slowdown grows with its load.
        known = loads.clip(max=max(*sampled, 1))
        pairs = zip(launches, known, strict=True)
        rows = [_features(*launch, load) for launch, own in pairs for load in own]
        slowdowns = _predict(_train(profile.launches), rows).reshape(loads.shape) - 1
        slowdowns = np.where(slowdowns < _NOISE, 0, slowdowns * loads / known)
    else:
        slowdowns = loads * np.array([[_contention(profile, *each)] for each in launches])
    results = []
    for (traits, alone_ms), own, slowdown in zip(launches, loads, slowdowns, strict=True):
        borne = own[slowdown <= THRESHOLDS[traits.operator_class]]
        results.append(
            Capacity(float(borne.max(initial=0)), float(slowdown[-1] * alone_ms / own[-1]))
        )
    return results


def held_out_error(profile: Profile) -> ModelError | None:
    """None if fewer than two kernels were measured under load."""
    measured = [each for each in profile.launches if each.under_load]
    kernels = list(dict.fromkeys(each.traits.kernel for each in measured))
    if len(kernels) < 2:
        return None
    errors, plain = [], []
    for fold in range(min(_FOLDS, len(kernels))):
        unseen = set(kernels[fold::_FOLDS])
        model = _train([each for each in measured if each.traits.kernel not in unseen])
        rows, ratios = _samples([each for each in measured if each.traits.kernel in unseen])
        errors += list(np.abs(_predict(model, rows) / ratios - 1))
        plain += list(np.abs(1 / ratios - 1))
    return ModelError(len(kernels), len(errors), float(np.mean(errors)), float(np.mean(plain)))


def _contention(profile: Profile, traits: Traits, alone_ms: float) -> float:
    """Slowdown a byte, with no measurements: a launch loses bandwidth while it waits for memory."""
    ms_per_byte = 1e3 / profile.traffic.bytes_per_second
    memory_share = min(traits.traffic_bytes * ms_per_byte / alone_ms, 1)
    return memory_share * ms_per_byte * (1 if profile.maps_pages else 2) / alone_ms


def _features(traits: Traits, alone_ms: float, added_bytes: float) -> list[float]:
    """The load comes first. Local memory and work for each item stand for the tiling."""
    items = max(traits.groups * traits.group_size, 1)
    return [
        added_bytes,
        added_bytes / alone_ms,
        *(traits.operator_class == each for each in OperatorClass),
        items,
        traits.group_size,
        traits.local_bytes,
        traits.flops / items,
        traits.flops / max(traits.traffic_bytes, 1),
        traits.traffic_bytes / alone_ms,
        alone_ms,
    ]


def _samples(launches: Sequence[LaunchTimes]) -> tuple[list[list[float]], np.ndarray]:
    pairs = [(each, loaded) for each in launches for loaded in each.under_load]
    rows = [_features(each.traits, each.alone_ms, loaded.added_bytes) for each, loaded in pairs]
    return rows, np.array([loaded.ms / each.alone_ms for each, loaded in pairs])


def _train(launches: Sequence[LaunchTimes]) -> Any:
    """Learns the logarithm of time under load over time alone, which more load never lowers."""
    xgboost = require("xgboost", "plan", "the model of load capacity")
    rows, ratios = _samples(launches)
    rows += [_features(each.traits, each.alone_ms, 0) for each in launches]
    targets = np.log(np.concatenate([ratios, np.ones(len(launches))]))
    settings = {
        # A timing is now and then far too long, so large residuals count only linearly.
        "objective": "reg:pseudohubererror",
        "huber_slope": 0.5,
        "base_score": 0.0,
        "max_delta_step": 0.5,
        "monotone_constraints": (1, 1),
        "max_depth": 3,
        "min_child_weight": 2,
        "eta": 0.15,
        "nthread": 1,
    }
    return xgboost.train(settings, xgboost.DMatrix(np.array(rows), targets, nthread=1), 60)


def _predict(model: Any, rows: list[list[float]]) -> np.ndarray:
    return np.exp(model.inplace_predict(np.array(rows)).astype(float))
