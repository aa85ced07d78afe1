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

from flashmem_tvm.compiler.options import Options
from flashmem_tvm.errors import Error
from flashmem_tvm.ir.graph import Graph
from flashmem_tvm.package.program import ALIGNMENT_BYTES
from flashmem_tvm.schedules.rule import Rule, Setting
from flashmem_tvm.support.atomic import atomic_write

FORMAT = "flashmem-tuning"
VERSION = 1
_MAX_PAGE_BYTES = 16 << 20


@dataclass(frozen=True)
class Trial:
    """A setting's time alone on the device; infinite if it failed, hung or answered wrongly."""

    setting: Setting
    ms: float


def model_key(graph: Graph, options: Options) -> str:
    """Names a model's structure, whatever its weights' values."""
    choices = (options.precision.value, options.storage.value, options.half_activations)
    text = repr((graph.module.script(), *choices, options.target.name))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Records:
    """Lines are only ever appended, so an interruption can cost at most the line being written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.trials: dict[str, list[Trial]] = defaultdict(list)
        self._choices: dict[str, Setting] = {}
        self._page_bytes: dict[str, int] = {}
        try:
            header, *lines = path.read_text("utf-8-sig", "replace").splitlines() or [""]
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}; check the path") from error
        _check_header(path, _parsed(header))
        for line in lines:
            self._take(_parsed(line))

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
    def for_device(folder: Path, device: str) -> "Records":
        path = folder / f"{re.sub(r'[^a-z0-9]+', '-', device.lower()).strip('-')}.jsonl"
        if not path.exists():
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise Error(f"cannot make {folder}: {error.strerror}; choose another") from error
            with atomic_write(path) as file:
                file.write(
                    json.dumps({"format": FORMAT, "version": VERSION, "device": device}).encode()
                )
        return Records(path)

    def setting(self, rule: Rule) -> Setting | None:
        """The one that won inside a whole model, or failing that, the fastest alone."""
        chosen = self._choices.get(rule.workload())
        return chosen if chosen and rule.accepts(chosen) else next(iter(self.fastest(rule)), None)

    def fastest(self, rule: Rule) -> list[Setting]:
        trials = sorted(self.trials.get(rule.workload(), []), key=lambda trial: trial.ms)
        return [t.setting for t in trials if math.isfinite(t.ms) and rule.accepts(t.setting)]

    def page_bytes(self, model: str) -> int | None:
        return self._page_bytes.get(model)

    def add_trial(self, workload: str, trial: Trial) -> None:
        ms = round(trial.ms, 6) if math.isfinite(trial.ms) else None
        self._append({"kind": "trial", "workload": workload, "setting": trial.setting, "ms": ms})

    def add_choice(self, workload: str, setting: Setting) -> None:
        self._append({"kind": "choice", "workload": workload, "setting": setting})

    def add_page_size(self, model: str, page_bytes: int) -> None:
        self._append({"kind": "page_size", "model": model, "page_bytes": page_bytes})

    def _append(self, record: dict[str, Any]) -> None:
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

    def _take(self, record: Any) -> None:
        """A line that is no record, as a torn one is not, says nothing."""
        match record:
            case {"kind": "trial", "workload": str(workload), "setting": dict(setting), "ms": ms}:
                is_time = isinstance(ms, int | float) and ms > 0
                self.trials[workload].append(Trial(setting, ms if is_time else math.inf))
            case {"kind": "choice", "workload": str(workload), "setting": dict(setting)}:
                self._choices[workload] = setting
            case {"kind": "page_size", "model": str(model), "page_bytes": int(size)}:
                if 0 < size <= _MAX_PAGE_BYTES and size % ALIGNMENT_BYTES == 0:
                    self._page_bytes[model] = size


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _check_header(path: Path, header: Any) -> None:
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise Error(f"{path} does not hold tuning records; make them with `flashmem tune`")
    if header.get("version") != VERSION:
        raise Error(
            f"{path} has tuning format version {header.get('version')} and this release reads "
            f"version {VERSION}; upgrade FlashMem, or tune into a new folder"
        )
