"""How the frozen files were made. It runs only under the release, f0e94d9, whose insides it uses.

RELEASE/.venv/bin/python tests/released/freeze.py
"""

import dataclasses
import json
import pkgutil
import tempfile
from pathlib import Path

import models
import numpy as np
import surface

import flashmem_tvm as flashmem

HERE = Path(__file__).parent


def release(name):
    """By name, since these modules have moved."""
    return pkgutil.resolve_name(f"flashmem_tvm.{name}")


read_program = release("package.file:read_program")


def write_json(path, value):
    lines = (f" {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def device_profile(name):
    """A device with slow images. For "rewritten" its buffers are fast, so kernels copy pages."""
    kinds = release("overlap.profile")
    fast, slow = kinds.Transfer(0, 1e12), kinds.Transfer(0, 1e8)
    return dataclasses.replace(
        release("overlap.estimates:ESTIMATES")["adreno-750"],
        reads=(kinds.ReadRate(16384, 1, 1e12),),
        maps_pages=False,
        image_upload=slow,
        buffer_upload=fast if name == "rewritten" else slow,
        kernel_copy=fast,
        load_ms_per_kernel=0,
        launch_gap_ms=0,
        handoff_ms=0,
    )


def freeze_package(name, case, scratch):
    path, options = HERE / f"packages/{name}.bin", dict(case.options)
    if name in ("planned", "rewritten"):
        device_profile(name).save(scratch / "profile.json")
        options |= {"profile": scratch / "profile.json", "budget": "1MiB"}
    flashmem.compile(case.model, path, **options)
    program = read_program(path)
    if name == "planned":
        gates = tuple(visit.first_launch for visit in program.entries[0].visits)
        plan = dataclasses.replace(program.plan, gates=(gates,))
        assert not release("overlap.check:check_form")(program, plan)
        release("package.file:replace_program")(path, dataclasses.replace(program, plan=plan))
    assert bool(program.scratch) == (name == "rewritten")
    assert program.tables or name != "table"
    arrays = {}
    with flashmem.load(path) as model:
        for at, inputs in enumerate(case.runs):
            arrays |= {f"{at}.{key}": x for key, x in (inputs | model.run(inputs)).items()}
    np.savez_compressed(path.with_suffix(".npz"), **arrays)
    info = dataclasses.asdict(flashmem.inspect(path))
    return {"info": info, "program_key": release("overlap.plan_file:program_key")(program)}


def freeze_tuning(scratch):
    """A choice for each kernel that differs from its default in group size, and a page size."""
    tuning, options_of = release("tuning.records"), release("options:Options").parse
    (HERE / "tuning/released.jsonl").unlink(missing_ok=True)
    records, model = tuning.Records.for_device(HERE / "tuning", "released"), models.every_rule()
    graph, steered = release("frontends:load_model")(model), {}
    schedules = release("schedules")
    for given in models.TUNED:
        records.add_page_size(tuning.model_key(graph, options_of(**given)), 32 << 10)
        options, settings = options_of(**given, page_size=32 << 10), {}
        for call in release("compiler:lower")(graph, options).calls():
            rule = schedules.rule_for(call.kernel, options.target)
            default = schedules.schedule(rule, rule.default()).code.group_size
            settings[rule.name] = records.setting(rule) or next(
                each
                for each in rule.settings()[::-7]
                if schedules.schedule(rule, each).code.group_size != default
            )
            if records.setting(rule) is None:
                records.add_choice(rule.workload(), settings[rule.name])
        assert len(settings) == 3
        flashmem.compile(model, scratch / "m.fmem", tuning=records.path, **given)
        program = read_program(scratch / "m.fmem")
        steered[json.dumps(given)] = {
            "settings": settings,
            "page_bytes": [page.size_bytes for page in program.pages],
            "grids": [
                [launch.groups, program.kernels[launch.kernel].group_size]
                for launch in program.entries[0].launches
            ],
        }
    write_json(HERE / "tuning/steered.json", steered)


def main():
    with tempfile.TemporaryDirectory() as folder:
        facts = {name: freeze_package(name, c, Path(folder)) for name, c in models.CASES.items()}
        write_json(HERE / "packages/facts.json", facts)
        freeze_tuning(Path(folder))
    write_json(HERE / "python.json", {n: surface.describe(n) for n in surface.documented_names()})
    write_json(HERE / "flags.json", surface.flags())


if __name__ == "__main__":
    main()
