"""Tuning records: one file of JSON lines for each device. docs/tuning.md has the format."""

import hashlib
import json
import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import ir, relax

from flashmem_tvm.codegen.targets import Api
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.errors import Error
from flashmem_tvm.ir.calls import live_shape
from flashmem_tvm.ir.expr import nodes_in
from flashmem_tvm.ir.graph import Graph, map_graphs
from flashmem_tvm.ir.sizes import bounds
from flashmem_tvm.package.program import ALIGNMENT_BYTES
from flashmem_tvm.passes.body import operator_of
from flashmem_tvm.schedules.rule import Rule, Setting
from flashmem_tvm.support.atomic import atomic_write
from flashmem_tvm.support.notices import notify
from flashmem_tvm.support.wording import listed
from flashmem_tvm.tuning import version1

FORMAT = "flashmem-tuning"
VERSION = 2
_MAX_PAGE_BYTES = 16 << 20


@dataclass(frozen=True)
class Trial:
    """A setting's time alone on the device; infinite if it failed, hung or answered wrongly.

    For a kernel whose sizes a run chooses, `at` has its axes' sizes in the trial.
    """

    setting: Setting
    ms: float
    at: tuple[int, ...] = ()


def model_key(graph: Graph, options: Options) -> str:
    """Names a model's structure, whatever its weights' values."""
    words = [options.precision.value, options.storage.value, options.target.name]
    words += ["half"] * options.half_activations

    def describe(module: tvm.IRModule) -> tvm.IRModule:
        main = module["main"]
        for each in (*main.params, *nodes_in(main.body, ir.Call)):
            words.append(operator_of(each))
            if isinstance(each.ty, relax.TensorType) and each.ty.shape is not None:
                words.append(f"{each.ty.dtype}{[bounds(size) for size in live_shape(each)]}")
        return module

    map_graphs(graph, describe)
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:20]


class Records:
    """Lines are only ever appended, so an interruption can cost at most the line being written.

    Lines from version 1 stay as they are, and are found by the keys that it gave them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.trials: dict[str, list[Trial]] = defaultdict(list)
        self._choices: dict[str, Setting] = {}
        self._page_bytes: dict[str, int] = {}
        self._convolutions: dict[str, dict[str, bool]] = defaultdict(dict)
        try:
            header, *lines = path.read_text("utf-8-sig", "replace").splitlines() or [""]
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}; check the path") from error
        self._header = _checked_header(path, _parsed(header))
        records = {at: _parsed(line) for at, line in enumerate(lines, 2) if line.strip()}
        for record in records.values():
            self._take(record)
        if skipped := [str(at) for at, record in records.items() if not isinstance(record, dict)]:
            notify(f"{path} has lines that are not records, and are skipped: {listed(skipped)}")

    @staticmethod
    def find(path: Path) -> "Records":
        """The records in a file, or in a folder that has those of one device."""
        files = sorted(path.glob("*.jsonl")) if path.is_dir() else [path] if path.exists() else []
        if not files:
            raise Error(f"there are no tuning records in {path}; make them with `flashmem tune`")
        if len(files) > 1:
            raise Error(
                f"{path} has the records of several devices; give one of their files: "
                + ", ".join(map(str, files))
            )
        return Records(files[0])

    @staticmethod
    def for_device(folder: Path, device: str, version: str = "") -> "Records":
        """Those that were made with another version of the device stay apart."""
        path = folder / f"{re.sub(r'[^a-z0-9]+', '-', device.lower()).strip('-')}.jsonl"
        if path.exists():
            if (found := Records(path))._header.get("device_version", version) == version:
                return found
            path = path.with_stem(f"{path.stem}-{hashlib.sha256(version.encode()).hexdigest()[:8]}")
        if not path.exists():
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise Error(f"cannot make {folder}: {error.strerror}; choose another") from error
            with atomic_write(path) as file:
                header = {"format": FORMAT, "version": VERSION, "device": device}
                file.write(
                    json.dumps(header | ({"device_version": version} if version else {})).encode()
                )
        return Records(path)

    def setting(self, rule: Rule) -> Setting | None:
        """The one that won inside a whole model, or failing that, the fastest alone."""
        for key in _keys(rule):
            if (chosen := self._choices.get(key)) and rule.accepts(chosen):
                return chosen
        return next(iter(self.fastest(rule)), None)

    def trials_of(self, rule: Rule, at: tuple[int, ...] | None = None) -> list[Trial]:
        """Those at one set of sizes, since only they compare; by default at the latest one's."""
        trials = [trial for key in _keys(rule) for trial in self.trials.get(key, ())]
        return [trial for trial in trials if trial.at == (trials[-1].at if at is None else at)]

    def fastest(self, rule: Rule, at: tuple[int, ...] | None = None) -> list[Setting]:
        trials = sorted(self.trials_of(rule, at), key=lambda trial: trial.ms)
        return [t.setting for t in trials if math.isfinite(t.ms) and rule.accepts(t.setting)]

    def page_bytes(self, graph: Graph, options: Options) -> int | None:
        keys = (key_of(graph, options) for key_of in (model_key, version1.model_key))
        return next(filter(None, map(self._page_bytes.get, keys)), None)

    def winograd(self, options: Options) -> frozenset[str]:
        """The sizes of the convolutions for which that method has won."""
        return frozenset(sizes for sizes, wins in self.convolutions(options).items() if wins)

    def convolutions(self, options: Options) -> dict[str, bool]:
        return self._convolutions[_options_key(options)]

    def add_convolution(self, options: Options, sizes: str, wins: bool) -> None:
        key = _options_key(options)
        self._append({"kind": "winograd", "options": key, "sizes": sizes, "wins": wins})

    def add_trial(self, workload: str, trial: Trial) -> None:
        ms = round(trial.ms, 6) if math.isfinite(trial.ms) else None
        record = {"kind": "trial", "workload": workload, "setting": trial.setting, "ms": ms}
        self._append(record | ({"at": trial.at} if trial.at else {}))

    def add_choice(self, workload: str, setting: Setting) -> None:
        self._append({"kind": "choice", "workload": workload, "setting": setting})

    def add_page_size(self, model: str, page_bytes: int) -> None:
        self._append({"kind": "page_size", "model": model, "page_bytes": page_bytes})

    def _append(self, record: dict[str, Any]) -> None:
        if self._header["version"] != VERSION:
            self._upgrade()
        # The newline comes first, so that a torn line cannot swallow the next.
        try:
            with open(self.path, "ab", buffering=0) as file:
                file.write(b"\n" + json.dumps(record, separators=(",", ":")).encode())
                os.fsync(file.fileno())
        except OSError as error:
            raise Error(
                f"cannot write {self.path}: {error.strerror}; make room, and tune again to resume"
            ) from error
        self._take(record)

    def _upgrade(self) -> None:
        """Changes the first line, and keeps every byte of the others."""
        header, path = self._header | {"version": VERSION}, self.path.resolve()
        with atomic_write(path) as file:
            old = path.read_bytes()
            file.write(json.dumps(header).encode() + old[len(old.splitlines()[0]) :])
        self._header = header

    def _take(self, record: Any) -> None:
        """A line that is no record, as a torn one is not, says nothing."""
        match record:
            case {"kind": "trial", "workload": str(workload), "setting": dict(setting), "ms": ms}:
                is_time = isinstance(ms, int | float) and ms > 0
                at = tuple(record["at"]) if isinstance(record.get("at"), list | tuple) else ()
                trial = Trial(_with_integers(setting), ms if is_time else math.inf, at)
                self.trials[workload].append(trial)
            case {"kind": "choice", "workload": str(workload), "setting": dict(setting)}:
                self._choices[workload] = _with_integers(setting)
            case {"kind": "winograd", "options": str(key), "sizes": str(sizes), "wins": bool(wins)}:
                self._convolutions[key][sizes] = wins
            case {"kind": "page_size", "model": str(model), "page_bytes": int(size)}:
                if 0 < size <= _MAX_PAGE_BYTES and size % ALIGNMENT_BYTES == 0:
                    self._page_bytes[model] = size


def _options_key(options: Options) -> str:
    name = options.target.name + "+vulkan" * (options.target.api is Api.VULKAN)
    return " ".join((name, options.storage.value, *options.rounding()))


def _keys(rule: Rule) -> list[str]:
    """The newer comes first."""
    return list(filter(None, (rule.workload(), version1.workload(rule))))


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _with_integers(setting: dict[str, Any]) -> Setting:
    """4.0 and true equal values of a knob, so a rule accepts them, and cannot use them."""
    whole = {k: int(v) for k, v in setting.items() if isinstance(v, int | float) and v % 1 == 0}
    return setting | whole


def _checked_header(path: Path, header: Any) -> dict[str, Any]:
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise Error(f"{path} does not hold tuning records; make them with `flashmem tune`")
    if header.get("version") not in (1, VERSION):
        raise Error(
            f"{path} has tuning format version {header.get('version')} and this release reads "
            f"up to version {VERSION}; upgrade FlashMem, or tune into a new folder"
        )
    return header
