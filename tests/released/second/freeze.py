"""How the second release's files were made. It runs only in the commit that added it.

python -m tests.released.second.freeze

Weights are seeded. The answers are those of onnxruntime, transformers and tokenizers.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
import transformers

import flashmem_tvm as flashmem
from flashmem_tvm.compiler.options import Options
from flashmem_tvm.compiler.stages import lower
from flashmem_tvm.frontends import load_model
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.planner.plan_file import program_key
from flashmem_tvm.schedules import rule_for, schedule
from flashmem_tvm.tuning.records import Records, Trial, model_key
from tests import choosing_model as choosing
from tests.frontends.harness import run_onnxruntime
from tests.frontends.language import tiny
from tests.released import surface
from tests.released.models import integers
from tests.released.second import declarations, models
from tests.text.conversation.models import Tiny
from tests.tiny_pair import TinyPair

HERE = Path(__file__).parent
COMMON = {"api": "both", "page_size": "16KiB"}
GREEDY = {"temperature": 0, "max_tokens": 6, "stop_tokens": []}


def write_json(name, value):
    lines = (f" {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def compile_folder(folder, path, **options):
    """The package does not note the folder, which is a temporary one."""
    flashmem.compile(folder, path, cache="fp32", **options | COMMON)
    program = read_program(path)
    notes = {key: value for key, value in json.loads(program.options).items() if key != "source"}
    replace_program(path, dataclasses.replace(program, options=json.dumps(notes)))


def freeze_choosing(path, _):
    """Ranges, a branch, a loop and a table."""
    names = [*choosing.FIRST, *choosing.LIGHT, *choosing.HEAVY, "step", *choosing.LAST]
    weights = {name: integers(at, -1, 1, 64, 64) / 8 for at, name in enumerate(names)}
    model = choosing.choosing_model(table=integers(0, -1, 1, choosing.TABLE_ROWS, 64), **weights)
    flashmem.compile(model, path, weights="fp16", **choosing.OPTIONS | COMMON)
    runs = [choosing.choosing_inputs(*each) for each in ((1, True, 0), (40, False, 3))]
    arrays = {}
    for at, inputs in enumerate(runs):
        arrays |= {f"{at}.{k}": x for k, x in (inputs | run_onnxruntime(model, inputs)).items()}
    np.savez_compressed(path.with_suffix(".npz"), **arrays)
    return {}


def freeze_mixture(path, scratch):
    """Experts, a cache and a recurrent state, with version 1 of each text table."""
    sizes = {"num_hidden_layers": 2, "layer_types": ["conv", tiny.FULL], "intermediate_size": 32}
    sizes |= {"moe_intermediate_size": 32, "dtype": "float16"}
    reference = tiny.checkpoint(scratch, "lfm2_moe", tokenizer=True, **sizes)
    compile_folder(scratch, path, max_length=128, chunk=16)
    small = Tiny(path, reference, transformers.PreTrainedTokenizerFast.from_pretrained(scratch))
    system, message = "Be short.", "Why is the sky blue?"
    prompt = small.prompt(message, system=system)
    with flashmem.load(path) as model, model.conversation(system) as chat:
        list(chat.reply(message, **GREEDY))
        chat.save(path.with_suffix(".chat"))
    tokens = prompt + small.greedy(prompt, 12)
    return {"system": system, "message": message, "tokens": tokens}


def freeze_pair(path, scratch):
    """An encoder and a Unigram tokenizer, which take version 2 of their tables."""
    pair, message = TinyPair.write(scratch), "the rain in spain"
    compile_folder(scratch, path)
    with flashmem.load(path) as model, model.conversation() as chat:
        list(chat.reply(message, **GREEDY))
        chat.save(path.with_suffix(".chat"))
    tokens = [pair.settings["decoder_start_token_id"], *pair.greedy(pair.inputs(message), 12)]
    return {"system": None, "message": message, "tokens": tokens}


def freeze_tuning(scratch):
    """Made-up results. Each kernel gets a group size that is not its default."""
    (HERE / "released.jsonl").unlink(missing_ok=True)
    records, model = Records.for_device(HERE, "released", "1.0"), models.tuned_model()
    graph, steered = load_model(model, models.SHAPES), {}
    for given in models.TUNED:
        records.add_page_size(model_key(graph, Options.parse(**given)), 32 << 10)
        options = Options.parse(**given, page_size=32 << 10)
        for sizes in lower(graph, options).convolutions:
            records.add_convolution(options, sizes, True)
        options = dataclasses.replace(options, winograd=records.winograd(options))
        for at, call in enumerate(lower(graph, options).calls()):
            rule = rule_for(call.kernel, options.target)
            if records.setting(rule) is None:
                default = schedule(rule, rule.default()).code.group_size
                others = rule.settings()[::-1]
                setting = next(s for s in others if schedule(rule, s).code.group_size != default)
                if at % 2:
                    records.add_choice(rule.workload(), setting)
                else:
                    records.add_trial(rule.workload(), Trial(setting, 1.0))
        path = scratch / "m.fmem"
        flashmem.compile(model, path, shapes=models.SHAPES, tuning=records.path, **given)
        steered[json.dumps(given)] = models.steering(read_program(path))
    write_json("steered.json", steered)


def main():
    facts = {}
    for freeze in (freeze_choosing, freeze_mixture, freeze_pair):
        path = HERE / f"{freeze.__name__.removeprefix('freeze_')}.bin"
        with tempfile.TemporaryDirectory() as folder:
            facts[path.stem] = freeze(path, Path(folder))
        facts[path.stem]["info"] = dataclasses.asdict(flashmem.inspect(path))
        facts[path.stem]["program_key"] = program_key(read_program(path))
    write_json("facts.json", facts)
    with tempfile.TemporaryDirectory() as folder:
        freeze_tuning(Path(folder))
    names = [*surface.documented_names(), "flashmem_tvm.tools.export:export"]
    write_json("python.json", {name: surface.describe(name) for name in names})
    write_json("flags.json", surface.flags())
    (HERE / "c.txt").write_text("\n".join(declarations.of_c()) + "\n")
    (HERE / "java.txt").write_text("\n".join(declarations.of_java()) + "\n")


if __name__ == "__main__":
    main()
