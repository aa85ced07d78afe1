"""Runs all of ONNX's node cases on the default OpenCL device, and writes docs/operators.md.

    oclgrind python -m tests.frontends.operator_table

Oclgrind is optional. It compiles these small kernels several times faster than PoCL, and checks
their memory accesses. Each result is appended to a log as it comes, so an interrupted run goes on
where it stopped. The exit status is 1 if any case is wrong or crashes, or a pinned one is lost.
A case that passes for the first time is pinned.

With --check it runs only the pinned cases, from the start, and changes no file.
"""

import argparse
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx.backend.test.case.test_case import TestCase

import flashmem_tvm as flashmem
from flashmem_tvm.frontends.operators import CONVERTERS
from tests.frontends import tflite_table
from tests.frontends.node_cases import PINNED, Outcome, judge, load_cases, pinned_names
from tests.vulkan import mode

_DIED = Outcome("crashed", ("the process died",))
_MISSING = Outcome("refused", (f"onnx {onnx.__version__} has no such case",))
_PAGE = """\
# Operators

`oclgrind python -m tests.frontends.operator_table` writes this page. It compiles and runs each of
the {total:,} node test cases of onnx {version}, here on the device "{device}". Without `oclgrind`
it uses the default OpenCL device.

| Passed | Refused by name | Wrong | Crashed |
|---|---|---|---|
| {passed:,} | {refused:,} | {wrong:,} | {crashed:,} |

Every case that passes is pinned in `tests/frontends/passing_cases.txt`, and must go on passing.

Integer and boolean results must be equal. Floats must be within the case's own relative tolerance
plus 1e-6. That tolerance is widened to 2^-8 for float16 and 2^-6 for bfloat16, because the expected
values round at every step and FlashMem computes in float32.

An operand that decides a shape, such as axes, pads or sizes, must be a constant. The cases pass
these as inputs, so the adapter (`flashmem_tvm.onnx_backend`) binds them before it compiles. Most
operators that are refused here still work on small constants, which are evaluated at compile time.
[Models](models.md) gives the supported types and the limits.

## ONNX

An operator's cases include those that ONNX expands into the operator's function body.

| Operator | Cases | Passed | Why the others are refused |
|---|---|---|---|
{rows}

## onnxruntime's own operators

{contributed}.

{tflite}
## PyTorch

Any operator that `torch.onnx.export` lowers to the ONNX operators above.
"""


def _read_log(log: Path) -> dict[str, Outcome]:
    records = map(json.loads, log.read_text().splitlines())
    return {name: Outcome(verdict, tuple(details)) for name, verdict, details in records}


def _record(log: Path, name: str, outcome: Outcome) -> None:
    with log.open("a") as file:
        file.write(json.dumps([name, outcome.verdict, outcome.details]) + "\n")


def _work(cases: Sequence[TestCase], log: Path, is_verbose: bool) -> None:
    for case in cases:
        outcome = judge(case)
        _record(log, case.name, outcome)
        if is_verbose:
            print(case.name, outcome.verdict, *outcome.details, flush=True)


def run_all(
    cases: Sequence[TestCase], log: Path, jobs: int, is_verbose: bool = False
) -> dict[str, Outcome]:
    """In child processes, so that a case that kills one is recorded and the rest still run."""
    # A log for each job, so that none is read while it is written.
    logs = [log.with_suffix(f".{job}.jsonl") for job in range(jobs)]
    log.parent.mkdir(parents=True, exist_ok=True)
    for each in logs:
        each.touch()
    workers = {}

    def pending(job: int) -> list[TestCase]:
        done = _read_log(logs[job])
        return [case for case in cases[job::jobs] if case.name not in done]

    def start(job: int) -> None:
        if remaining := pending(job):
            arguments = remaining, logs[job], is_verbose
            worker = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
            worker.start()
            workers[worker.sentinel] = job, worker

    for job in range(jobs):
        start(job)
    while workers:
        job, worker = workers.pop(multiprocessing.connection.wait(workers)[0])
        worker.join()
        for case in pending(job)[:1]:
            _record(logs[job], case.name, _DIED)
        start(job)
    outcomes = {name: outcome for each in logs for name, outcome in _read_log(each).items()}
    for each in logs:
        each.unlink()
    return outcomes


def failures(outcomes: Mapping[str, Outcome], pinned: Sequence[str]) -> dict[str, Outcome]:
    """Each case that is wrong or crashes, and each pinned one that does not pass."""
    lost = {name: outcomes.get(name, _MISSING) for name in pinned}
    faulty = {name: x for name, x in outcomes.items() if x.verdict != "refused"}
    return {name: x for name, x in (faulty | lost).items() if x.verdict != "passed"}


def _page(cases: Sequence[TestCase], outcomes: Mapping[str, Outcome]) -> str:
    by_name = {case.name: case for case in cases}
    by_operator: dict[str, list[Outcome]] = defaultdict(list)
    for case in cases:
        original = by_name.get(re.sub(r"_expanded(_ver\d+)?$", "", case.name), case)
        node = original.model.graph.node[-1]
        by_operator[f"{node.domain}.{node.op_type}".lstrip(".")].append(outcomes[case.name])
    rows = []
    for operator, own in sorted(by_operator.items()):
        causes = {
            cause if x.verdict == "refused" else f"**{x.verdict}**"
            for x in own
            for cause in x.details
        }
        passed = sum(x.verdict == "passed" for x in own)
        rows.append(f"| {operator} | {len(own)} | {passed} | {_summary(causes)} |")
    totals = Counter(outcomes[case.name].verdict for case in cases)
    contributed = (op for domain, op in CONVERTERS if domain or not onnx.defs.has(op))
    return _PAGE.format(
        total=len(cases),
        version=onnx.__version__,
        device=flashmem.devices()[0].name,
        rows="\n".join(rows),
        contributed=", ".join(sorted(contributed)),
        tflite=tflite_table.section(),
        **{verdict: totals[verdict] for verdict in ("passed", "refused", "wrong", "crashed")},
    )


def _summary(causes: set[str]) -> str:
    matches = {
        cause: re.fullmatch(r"type (\w+) is not supported.*", cause) for cause in sorted(causes)
    }
    types = dict.fromkeys(match[1].split("_")[0] for match in matches.values() if match)
    others = [cause for cause, match in matches.items() if not match]
    return "; ".join([f"type {', '.join(types)}"] * bool(types) + others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--log", type=Path, default=Path("build/node_cases.jsonl"))
    parser.add_argument("--page", type=Path, default=Path("docs/operators.md"))
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--check", action="store_true", help="run only the pinned cases")
    parser.add_argument("--match", default="", help="with --check, a pattern for their names")
    args = parser.parse_args()
    cases, pinned = load_cases(), pinned_names()
    if args.check:
        pinned = [name for name in pinned if re.search(args.match, name)]
        cases = [case for case in cases if case.name in pinned]
        with tempfile.TemporaryDirectory() as folder:
            outcomes = run_all(cases, Path(folder, "log"), args.jobs)
    else:
        outcomes = run_all(cases, args.log, args.jobs, is_verbose=True)
        args.page.write_text(_page(cases, outcomes))
        passed = (name for name, outcome in outcomes.items() if outcome.verdict == "passed")
        PINNED.write_text("".join(f"{name}\n" for name in sorted({*pinned, *passed})))
    failed = failures(outcomes, pinned)
    for name, outcome in failed.items():
        print("FAILED", name, outcome.verdict, *outcome.details)
    print(f"{len(outcomes)} cases ran, {len(pinned)} were pinned, and {len(failed)} failed")
    sys.exit(bool(failed) or not outcomes)


if __name__ == "__main__":
    if mode.ON_VULKAN:
        mode.enter()
    main()
