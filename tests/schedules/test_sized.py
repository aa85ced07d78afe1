"""Kernels follow the sizes of a run."""

import re

import pytest
import tvm
from tvm import relax

from flashmem_tvm.codegen.targets import TARGETS
from flashmem_tvm.ir import sizes
from flashmem_tvm.ir.kernel import write_kernel
from flashmem_tvm.lowering.traffic import live_traffic_bytes, traffic_bytes
from flashmem_tvm.schedules import RULES, rule_for, schedule
from tests.schedules import sized
from tests.schedules.test_rules import under_oclgrind


def scheduled(case, **knobs):
    rule = rule_for(case.kernel, TARGETS["gpu"])
    return schedule(rule, {knob: rule.default()[knob] for knob in rule.knobs} | knobs)


def test_every_rule_is_right_and_clean_at_ragged_live_sizes(tmp_path):
    printed, complaints = under_oclgrind("-m", "tests.schedules.sized", tmp_path)
    assert complaints == ""
    assert all(f"Oclgrind Simulator {rule.name}" in printed for rule in RULES)


def test_divisions_too_large_for_a_reciprocal_are_right(tmp_path):
    case = sized.large_transpose()
    assert "mul_hi" not in scheduled(case).code.source
    sized.check(case, tmp_path, sized.live_sizes(case.kernel)[:2])


def test_kernels_that_differ_in_their_variables_stay_apart_but_share_code():
    one, again, other = (sized.product(sized.size(name, 1, 9), 8, 8) for name in "aab")
    builder = relax.BlockBuilder(tvm.IRModule())
    functions = [builder.add_func(write_kernel(each.kernel), "f") for each in (one, again, other)]
    assert functions[0] == functions[1] != functions[2]
    assert scheduled(one).code == scheduled(other).code
    assert scheduled(one).sizes != scheduled(other).sizes


@pytest.mark.opencl
@pytest.mark.parametrize("staged", [0, 1, 2])
def test_a_convolution_divides_by_its_width_before_its_loop_and_loads_vectors(staged):
    source = scheduled(sized.convolution(56, 64, 64, low=7), staged=staged).code.source
    before, _, after = source.partition("for (")
    loop = after[: after.index("\n  }")]
    assert "mul_hi" in before
    assert not re.search(r"mul_hi|[/%] \(*size", loop)
    assert not re.search(r"x_0\[", loop)


def test_a_wide_range_gets_a_tiling_for_small_runs_too(tmp_path):
    case = sized.paired()
    rule = rule_for(case.kernel, sized.SMALL_GPU)
    singles = [each for each in rule.settings() if each != rule.default()]
    assert rule.accepts(rule.default())
    assert not rule.accepts({**singles[0], "paired": 1})
    assert rule.estimate(rule.default()) * 1.05 < min(map(rule.estimate, singles))
    sized.check(case, tmp_path, settings=lambda rule: [rule.default()], target=rule.target)


def test_work_is_in_proportion_to_the_live_sizes():
    rows = sizes.Variable("rows", 1, 512)
    case = sized.product(sizes.of(rows), 64, 64)
    figures = scheduled(case).groups, case.kernel.live_flops, live_traffic_bytes(case.kernel)
    quarter, whole = ([sizes.evaluate(each, {rows: at}) for each in figures] for at in (128, 512))
    assert whole[0] == 4 * quarter[0]
    assert quarter[1:] == [2 * 128 * 64 * (2 * 64 + 1), 4 * 2 * (2 * 128 * 64 + 64 * 64)]
    assert whole[1:] == [case.kernel.flops, traffic_bytes(case.kernel)]


@pytest.mark.parametrize(("rows", "quads"), [(3, 1), (5, 3), (7, 2)])
def test_unrolled_sums_that_are_no_power_of_two_cover_every_ragged_size(rows, quads, tmp_path):
    setting = {"rows": rows, "quads": quads, "items_m": 8, "items_n": 4, "items_k": 4}
    setting |= {"depth": 2, "staged": 2}
    for case in (sized.convolution(9, 12, 52), sized.product(sized.size("rows", 0, 67), 75, 53)):
        assert rule_for(case.kernel, TARGETS["gpu"]).accepts(setting)
        sized.check(case, tmp_path, settings=lambda rule: [setting])
