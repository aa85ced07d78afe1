"""The runtime under outside counts, injected faults, ThreadSanitizer and a fuzzer."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from flashmem_tvm.package.encoding import encode
from flashmem_tvm.package.file import read_program
from flashmem_tvm.package.program import Format
from flashmem_tvm.runtime import inspect
from tests.runtime.builds import FIXED_ADDRESSES, build, fuzz
from tests.runtime.packages import write_accumulator, write_chain, write_paths
from tests.runtime.stacks import write_stacks
from tests.runtime.stepper import write_stepper
from tests.runtime.test_format import write_version_1
from tests.runtime.test_steps import echo
from tests.vulkan.mode import ON_VULKAN, is_complaint
from tests.vulkan.spy import ROLES

# What the runtime charges for thread stacks and its own records, and need not use.
# On Vulkan also for what it rounds up, which a driver need not.
ALLOWANCE_BYTES = (400 if ON_VULKAN else 320) << 10
# An engine chooses the mapped route on a phone whose pitch suits these narrow pages.
ROUTES = {"copy": {}, "mapped": {"FLASHMEM_SPY_PHONE": "mali", "FLASHMEM_SPY_PITCH": "16"}}
if ON_VULKAN:  # There only the pages that are buffers can be mapped.
    ROUTES = {"copy": {"FLASHMEM_SPY_ROLE": str(ROLES["card"])}, "mapped": {}}


def execute(command, timeout=600, **environment):
    api, spy = ("VULKAN", "vulkan_spy") if ON_VULKAN else ("OPENCL", "spy")
    environment = {**os.environ, f"FLASHMEM_{api}_LIBRARY": str(build(spy)), **environment}
    done = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert not is_complaint(done.stdout), done.stdout[:6000]
    return done


def audit(command, budget, *samples, route="copy"):
    paths = [sample.save_arrays() for sample in samples]
    return json.loads(execute([build("audit"), command, budget, *paths], **ROUTES[route]).stdout)


def smallest_budget(*samples):
    """Enough for these models together: the largest alone, and the others' bookkeeping."""
    return max(inspect(s.path).min_budget_bytes for s in samples) + 40_000 * (len(samples) - 1)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("extra_bytes", [0, 2 << 20, 6 << 20, 1 << 30])
def test_outside_count_agrees_with_peak_and_steady_runs_allocate_nothing(
    tmp_path, extra_bytes, route
):
    sample = write_chain(tmp_path / "big.fmem", rows=4096, copies=5000, lookahead_bytes=2 << 20)
    budget = smallest_budget(sample) + extra_bytes
    result = audit("measure", budget, sample, route=route)
    assert result["counted_bytes"] <= result["reported_bytes"] <= budget
    # On Vulkan, the two further pages of biases are each charged as 64 KiB.
    slack_bytes = ALLOWANCE_BYTES + (128 << 10) * (ON_VULKAN and extra_bytes > 0)
    assert result["counted_bytes"] >= result["reported_bytes"] - slack_bytes
    assert result["first_allocations"] > 0
    assert result["steady_allocations"] == [0, 0, 0]


@pytest.mark.parametrize("extra_bytes", [0, 200_000, 1 << 30])
def test_runs_of_changing_sizes_and_paths_allocate_nothing(tmp_path, extra_bytes):
    sample = write_paths(tmp_path / "paths.fmem", copies=100)
    budget = smallest_budget(sample) + extra_bytes
    result = audit("measure", budget, sample)
    assert result["counted_bytes"] <= result["reported_bytes"] <= budget
    assert result["steady_allocations"] == [0, 0, 0]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("states", [1, 4])
def test_states_stay_in_budget_and_runs_on_them_allocate_nothing(stepper, states, route):
    budget = smallest_budget(stepper) + (states - 1) * (
        stepper.program.state_bytes + 30_000 + 140_000 * ON_VULKAN
    )
    result = audit("measure-states", budget, stepper, route=route)
    assert result["states"] == states
    assert budget - 2 * ALLOWANCE_BYTES < result["counted_bytes"] <= result["reported_bytes"]
    assert result["reported_bytes"] <= budget
    assert result["steady_allocations"] == [0, 0]


def test_the_c_api_takes_and_reports_live_shapes(paths):
    assert audit("use-shapes", 0, paths)["runs"] == 1


def test_variables_terms_and_steps_are_counted_in_the_budget(tmp_path):
    def lengthen(program):
        entry = program.entries[0]
        variables = (*entry.variables, *[replace(entry.variables[2], name="v" * 40)] * 20_000)
        steps = (*entry.steps, *[entry.steps[0]] * 20_000)
        entry = replace(entry, variables=variables, terms=entry.terms * 5000, steps=steps)
        return replace(program, entries=(entry,))

    # Its pages are large enough that the encoded program does not decide the budget.
    sample = write_paths(tmp_path / "paths.fmem", layers=1, rows=8, copies=400, edit=lengthen)
    result = audit("measure", budget := smallest_budget(sample), sample)
    assert 20 * ALLOWANCE_BYTES < result["counted_bytes"] <= result["reported_bytes"] <= budget


@pytest.mark.opencl
def test_the_budget_of_version_1_covers_records_that_have_grown_since(tmp_path):
    def repeat(program):
        return replace(program, entries=program.entries * 10_000)

    sample = write_chain(tmp_path / "m.fmem", layers=1, rows=2, tokens=1, arena_bytes=4 << 20)
    write_version_1(sample.path, repeat(sample.program))
    result = audit("measure", budget := smallest_budget(sample), sample)
    assert 40 * ALLOWANCE_BYTES < result["counted_bytes"] <= result["reported_bytes"] <= budget


def test_a_long_program_is_counted_in_the_budget(tmp_path):
    sample = write_chain(tmp_path / "long.fmem", layers=4000, rows=2)
    budget = smallest_budget(sample)
    result = audit("measure", budget, sample)
    assert 2 * ALLOWANCE_BYTES < result["counted_bytes"] <= result["reported_bytes"] <= budget


@pytest.mark.parametrize("extra_bytes", [0, 1 << 20])
def test_models_in_one_engine_stay_in_budget_by_an_outside_count(tmp_path, chain, extra_bytes):
    wide = write_chain(tmp_path / "wide.fmem", layers=4, rows=2048, seed=1)
    roomy = write_chain(tmp_path / "roomy.fmem", arena_bytes=1 << 20, seed=2)
    budget = smallest_budget(chain, wide, roomy) + extra_bytes
    result = audit("measure", budget, chain, wide, roomy)
    assert result["counted_bytes"] <= result["reported_bytes"] <= budget
    assert result["steady_allocations"] == [0, 0, 0]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("command", "least_faults"),
    [("fail-driver", 150), ("lose-device", 150), ("fail-allocations", 50), ("fail-reads", 10)],
)
def test_failing_any_call_gives_an_error_or_the_answer_and_leaks_nothing(
    tiny, command, least_faults, route
):
    result = audit(command, smallest_budget(tiny) + 2000, tiny, route=route)
    assert result["faults"] >= least_faults
    assert result["errors"] >= result["faults"] / 4


@pytest.mark.parametrize("command", ["fail-driver", "fail-allocations"])
def test_failing_any_call_among_steps_does_the_same(tmp_path, command):
    sample = write_paths(tmp_path / "m.fmem", tokens=9, layers=1, rows=8)
    result = audit(command, smallest_budget(sample), sample)
    assert result["errors"] >= result["faults"] / 4 > 10


@pytest.mark.parametrize("command", ["fail-driver", "fail-allocations", "fail-reads"])
def test_failing_any_call_on_states_does_the_same(tmp_path, command):
    sample = write_stepper(tmp_path / "m.fmem", layers=3, rows=8, cache_bytes=256)
    result = audit(command, smallest_budget(sample), sample)
    assert result["errors"] >= result["faults"] / 4 > 2


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    return write_stacks(tmp_path_factory.mktemp("stacks") / "m.fmem")


@pytest.mark.parametrize(
    "command", ["fail-driver", "lose-device", "fail-allocations", "fail-reads"]
)
def test_failing_any_call_among_choices_does_the_same(stacks, command):
    result = audit(command, smallest_budget(stacks) + 40_000, stacks)
    assert result["errors"] >= result["faults"] / 4 > 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_cache_of_experts_stays_in_budget_by_an_outside_count(stacks, route):
    result = audit("measure", budget := smallest_budget(stacks) + 40_000, stacks, route=route)
    assert result["counted_bytes"] <= result["reported_bytes"] <= budget
    assert result["steady_allocations"] == [0, 0, 0]


@pytest.mark.parametrize(
    ("route", "extra_bytes"), [("copy", 0), ("copy", 80_000), ("mapped", 80_000)]
)
def test_slot_reuse_is_safe_with_poison_and_random_delays(tmp_path, route, extra_bytes):
    sample = write_chain(tmp_path / "m.fmem", layers=7, rows=96, tokens=1)
    result = audit("jitter", smallest_budget(sample) + extra_bytes, sample, route=route)
    assert result["runs"] == 1000
    assert result["bytes_read"] > 1000 * sample.page_bytes / 2
    assert (result["bytes_mapped"] > 0) == (route == "mapped")


@pytest.mark.parametrize("route", ROUTES)
def test_short_interrupted_and_refused_direct_reads_are_retried(chain, route):
    result = audit("read-awkwardly", smallest_budget(chain), chain, route=route)
    assert result["awkward"] > 3 * result["plain"]
    assert result["refused"] <= 8  # Each reader may try once before it learns.


def test_ten_thousand_runs_and_a_thousand_loads_leave_everything_flat(tiny):
    assert audit("endure", smallest_budget(tiny) + 2000, tiny)["runs"] == 11_001


@pytest.mark.parametrize("route", ROUTES)
def test_eight_threads_at_random_are_clean_under_thread_sanitizer(
    tmp_path, tiny, paths, stacks, route
):
    samples = [
        tiny,
        paths,
        stacks,
        write_chain(tmp_path / "a.fmem", formats=(Format.FLOAT32, Format.FLOAT16), seed=1),
        write_chain(tmp_path / "b.fmem", arena_bytes=200_000, passes=2, seed=2),
        write_stepper(tmp_path / "c.fmem", cache_bytes=8192),
    ]
    # Compiles the kernels, which the sanitizer would slow.
    audit("measure", 0, tiny, samples[-1], route=route)
    seconds = os.environ.get("FLASHMEM_STRESS_SECONDS", "4")
    command = [build("stress"), seconds, smallest_budget(*samples) + 60_000]
    done = execute(
        [*FIXED_ADDRESSES, *command, *(sample.save_arrays() for sample in samples)],
        timeout=int(seconds) + 120,
        TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1",
        **ROUTES[route],
    )
    result = json.loads(done.stdout)
    assert min(result["right"], result["cancelled"], result["preemptions"]) > 0


def test_fuzzing_the_package_reader_finds_nothing(
    tmp_path: Path, tiny, chain, paths, stepper, stacks
):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    accumulator = write_accumulator(corpus / "accumulator.fmem")
    write_version_1(shutil.copy(accumulator, corpus / "old.fmem"), read_program(accumulator))
    fixed = (tiny.program, chain.program, read_program(accumulator))
    sized = (paths.program, replace(fixed[2], entries=(echo(), echo(low=2, high=100))))
    for version, programs in ((1, fixed), (2, (*fixed, *sized, stepper.program, stacks.program))):
        for number, program in enumerate(programs):
            (corpus / f"program{version}{number}").write_bytes(encode(program, version))
    fuzz("fuzz", [], tmp_path, runs=40_000)
