"""MetaSchedule's evolutionary search and XGBoost cost model, over a rule's settings.

A rule writes its loop nest itself, so a trace holds one decision: which of the settings that fit.
"""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig

from flashmem_tvm.schedules import RULES
from flashmem_tvm.schedules.rule import TEXTURED, Rule, Setting
from flashmem_tvm.tuning.records import Trial

_TARGET = tvm.target.Target("opencl")
_ANNOTATION = "flashmem.setting"
_KNOBS = max(len(rule.knobs) for rule in RULES)
# A setting that the rule expects to take twice as long as the best is drawn 2**4 times less often.
_PRIOR_SHARPNESS = 4
_SWITCHING = 0.25
_FAILED_SECONDS = 1e10


class Search:
    """The search for one workload. All searches of a model share one cost model."""

    def __init__(self, rule: Rule, cost_model: "CostModel", earlier: Sequence[Trial]) -> None:
        self.rule = rule
        self._settings, self._cost_model = rule.settings(), cost_model.model
        self._numbers = {_key(each): number for number, each in enumerate(self._settings)}
        # Records may hold settings that still fit, and that the search no longer tries.
        earlier = [
            trial
            for trial in earlier
            if rule.accepts(trial.setting) and _key(trial.setting) in self._numbers
        ]
        self._tried = {self._numbers[_key(trial.setting)] for trial in earlier}
        self._estimates = np.array([rule.estimate(each) for each in self._settings])
        self._estimates /= self._estimates.min()
        prior = self._estimates**-_PRIOR_SHARPNESS
        self._prior = (prior / prior.sum()).tolist()
        self._module = _stand_in(rule.workload())
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(self._module)
        space = ms.space_generator.ScheduleFn(
            self._decide, sch_rules=[], postprocs=[], mutator_probs={_Neighbour(self): 1.0}
        )
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=48, init_min_unmeasured=24, genetic_num_iters=2, max_fail_count=1
        )
        self._context = _tune_context(self._module, space, strategy, rule.workload())
        cost_model.searches[rule.workload()] = self
        self._spaces = self._context.generate_design_space()
        self._trace, self._is_started = self._spaces[0].trace, False
        self.learn(earlier)

    @property
    def is_exhausted(self) -> bool:
        return len(self._tried) == len(self._settings)

    def propose(self, count: int) -> list[Setting]:
        """Up to `count` settings that have not been tried; the first call includes the default."""
        if not self._is_started:
            self._is_started = True
            self._context.pre_tuning(1 << 30, count, self._spaces, self._database, self._cost_model)
        numbers = [self._numbers[_key(self.rule.default())]] if not self._tried else []
        if len(self._settings) - len(self._tried) > 2 * count:
            candidates = self._context.generate_measure_candidates() or []
            numbers += [_decision(each.sch.trace) for each in candidates]
        # The search does not know what an earlier run tried, and may propose nothing new.
        numbers += np.argsort(self._estimates, kind="stable").tolist()
        fresh = [number for number in dict.fromkeys(numbers) if number not in self._tried][:count]
        self._tried.update(fresh)
        return [self._settings[number] for number in fresh]

    def learn(self, trials: Sequence[Trial]) -> None:
        candidates, results = [], []
        for trial in trials:
            schedule = s_tir.Schedule(self._module)
            _with_decision(self._trace, self._numbers[_key(trial.setting)]).apply_to_schedule(
                schedule, True
            )
            seconds = [min(trial.ms / 1e3, _FAILED_SECONDS)]
            record = ms.database.TuningRecord(schedule.trace, self._workload, seconds, _TARGET)
            self._database.commit_tuning_record(record)
            candidates.append(ms.MeasureCandidate(schedule, []))
            results.append(ms.runner.RunnerResult(seconds, None))
        self._cost_model.update(self._context, candidates, results)

    def features(self, number: int) -> list[float]:
        kernel, knobs = self.rule.kernel, [self._settings[number][each] for each in self.rule.knobs]
        length = max((each.k.extent for each in kernel.reductions), default=1)
        sizes = [*(axis.extent for axis in kernel.axes), length]
        # Tile and group sizes are products of knobs, which trees cannot form for themselves.
        knobs += [1] * (_KNOBS - len(knobs))
        products = [a * b for at, a in enumerate(knobs) for b in knobs[at + 1 :]]
        is_textured = TEXTURED in self._settings[number]
        values = [*sizes, *knobs, *products, is_textured, self._estimates[number]]
        return [RULES.index(type(self.rule)), *(math.log2(1 + value) for value in values)]

    def neighbour(self, number: int) -> int | None:
        """A setting that fits and differs in one or two knobs."""
        for _ in range(16):
            setting = dict(self._settings[number])
            for knob in random.choices(list(self.rule.knobs), k=2):
                setting[knob] = random.choice(self.rule.knobs[knob])
            if random.random() < _SWITCHING and not setting.pop(TEXTURED, 0):
                setting[TEXTURED] = 1
            if self._numbers.get(_key(setting), number) != number:
                return self._numbers[_key(setting)]
        return None

    def _decide(self, schedule: s_tir.Schedule) -> None:
        choice = schedule.sample_categorical(list(range(len(self._settings))), self._prior)
        schedule.annotate(schedule.get_sblock("root"), _ANNOTATION, choice)


class CostModel:
    def __init__(self) -> None:
        self.searches: dict[str, Search] = {}
        self.model = ms.cost_model.XGBModel(
            extractor=_Features(self.searches),
            num_warmup_samples=48,
            # Training competes with the workers for cores, so it gets one thread and few rounds.
            config=XGBConfig(max_depth=8, gamma=0.003, eta=0.3, nthread=1),
            early_stopping_rounds=3,
        )


def _stand_in(workload: str) -> tvm.IRModule:
    """An empty function that carries the decision, since MetaSchedule refuses scalar arguments."""
    root = s_tir.SBlock([], [], [], "root", tirx.Evaluate(0))
    function = tirx.PrimFunc([], s_tir.SBlockRealize([], True, root))
    attributes = {"global_symbol": "main", "s_tir": True, "flashmem.workload": workload}
    return tvm.IRModule({"main": function.with_attr(attributes)})


def _tune_context(
    module: tvm.IRModule, space: ms.SpaceGenerator, strategy: ms.SearchStrategy, name: str
) -> ms.TuneContext:
    """TuneContext's own constructor first spends many seconds loading tensor core intrinsics."""
    threads, seed, log = 1, -1, lambda *_: None
    context = _ffi_api.TuneContext(module, _TARGET, space, strategy, name, threads, seed, log)
    _ffi_api.TuneContextInitialize(context)
    return context


def _key(setting: Setting) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(setting.items()))


def _decision(trace: s_tir.Trace) -> int:
    return int(next(iter(trace.decisions.values())))


def _with_decision(trace: s_tir.Trace, number: int) -> s_tir.Trace:
    return trace.with_decision(next(iter(trace.decisions)), number, remove_postproc=True)


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self, searches: dict[str, Search]) -> None:
        self._searches = searches

    def extract_from(self, context: ms.TuneContext, candidates: list[Any]) -> list[Any]:
        search = self._searches[str(context.task_name)]
        rows = (
            np.array([search.features(_decision(each.sch.trace))], "float32") for each in candidates
        )
        return [tvm.runtime.tensor(row) for row in rows]


@derived_object
class _Neighbour(ms.mutator.PyMutator):
    def __init__(self, search: Search) -> None:
        self._search = search

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        """It needs nothing from the context."""

    def apply(self, trace: s_tir.Trace, _: object) -> s_tir.Trace | None:
        neighbour = self._search.neighbour(_decision(trace))
        return None if neighbour is None else _with_decision(trace, neighbour)

    def clone(self) -> ms.Mutator:
        return _Neighbour(self._search)
