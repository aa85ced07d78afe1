"""A seeded encoder and decoder in optimum's form, and onnxruntime's answers without a cache."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
import tokenizers
from onnx import helper

import flashmem_tvm as flashmem
from tests.compiler.sized import model_of
from tests.frontends.harness import floats, ints, run_onnxruntime

VOCABULARY, STOP, START, CHOICES, PLAIN = 301, 1, 0, (290, 291, 292), 295
WEIGHTS = {
    "words": floats(VOCABULARY, 16),
    "places": floats(40, 16, seed=1),
    "heads": ints(0, 0, 2, 8),
    "rows": ints(0, 0, 16),
    "middle": ints(1, 2),
    "last": ints(-1),
    "one": np.int64(1),
    "zero": np.int64(0),
    "never": np.float32(-1e9),
    "free": np.float32(0),
    "head": (16, VOCABULARY),
    **dict.fromkeys(("mix", "query", "dk", "dv", "ek", "ev"), (16, 16)),
}
_CACHE = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
_PASTS = ", ".join(f'float[batch, 2, {name[2]}, 8] "past_key_values.{name}"' for name in _CACHE)
_TOKENS = "int64[batch, source] encoder_attention_mask, int64[batch, count] input_ids"
_HIDDEN = "float[batch, source, 16] encoder_hidden_states"
_ENCODER = """g (int64[batch, source] input_ids, int64[batch, source] attention_mask) => (y) {
    x = Gather(words, input_ids)  mixed = MatMul(x, mix)  y = Tanh(mixed)
}"""


def _heads(result, x, weight):
    return f"""{weight}1 = MatMul({x}, {weight})  {weight}2 = Reshape({weight}1, heads)
        {result} = Transpose <perm = [0, 2, 1, 3]> ({weight}2)"""


def _attended(name, keys, values, seen):
    return f"""{name}t = Transpose <perm = [0, 1, 3, 2]> ({keys})  {name}s = MatMul(q, {name}t)
        {name}b = Where({seen}, free, never)  {name}m = Add({name}s, {name}b)
        {name}p = Softmax({name}m)  {name} = MatMul({name}p, {values})"""


def _decoder(has_cache):
    pasts, presents = (
        [f'"{kind}.{each}"' for each in _CACHE] for kind in ("past_key_values", "present")
    )
    if has_cache:
        start = f"held = Shape <start = 2, end = 3> ({pasts[0]})  start = Squeeze(held)"
        parts = [_heads("k", "x", "dk"), _heads("v", "x", "dv")]
        parts += [f"{presents[i]} = Concat <axis = 2> ({pasts[i]}, {'kv'[i]})" for i in range(2)]
    else:
        start = "start = Identity(zero)"
        sources = ["x"] * 2 + ["encoder_hidden_states"] * 2
        parts = list(map(_heads, presents, sources, ("dk", "dv", "ek", "ev")))
    return f"""g ({_TOKENS}, {_PASTS if has_cache else _HIDDEN})
            => (logits, {", ".join(presents[:2] if has_cache else presents)}) {{
        {start}  n = Shape <start = 1> (input_ids)  count = Squeeze(n)  end = Add(start, count)
        own = Range(start, end, one)  all = Range(zero, end, one)  down = Unsqueeze(own, last)
        before = LessOrEqual(all, down)  wide = Unsqueeze(encoder_attention_mask, middle)
        real = Greater(wide, zero)  e = Gather(words, input_ids)  p = Gather(places, own)
        x = Add(e, p)  {_heads("q", "x", "query")}  {" ".join(parts)}
        {_attended("near", *presents[:2], "before")}
        {_attended("far", *(pasts if has_cache else presents)[2:], "real")}
        both = Add(near, far)  turned = Transpose <perm = [0, 2, 1, 3]> (both)
        joined = Reshape(turned, rows)  h = Add(joined, x)  logits = MatMul(h, head)
    }}"""


def _model(text):
    return model_of(text, **{name: x for name, x in WEIGHTS.items() if name in text})


def _merged(first, later):
    """Its branch with a cache gives empty constants for what it does not make."""
    nothing = helper.make_tensor("", onnx.TensorProto.FLOAT, (0, 2, 1, 8), [])
    names = [output.name for output in first.graph.output]
    unused = [helper.make_node("Constant", [], [name], value=nothing) for name in names[3:]]
    branches = {
        side: helper.make_graph(nodes, side, [], first.graph.output)
        for side, nodes in (
            ("then_branch", [*later.graph.node, *unused]),
            ("else_branch", first.graph.node),
        )
    }
    inputs = [*first.graph.input, *later.graph.input[2:]]
    inputs.append(helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    choice = helper.make_node("If", ["use_cache_branch"], names, **branches)
    graph = helper.make_graph([choice], "g", inputs, first.graph.output, first.graph.initializer)
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=10)


@dataclass(frozen=True)
class TinyPair:
    folder: Path
    tokenizer: tokenizers.Tokenizer
    settings: dict

    @staticmethod
    def write(folder, is_merged=False, **settings):
        folder.mkdir(exist_ok=True)
        first, later = _model(_decoder(False)), _model(_decoder(True))
        models = {"decoder_model": first, "decoder_with_past_model": later}
        models = {"decoder_model_merged": _merged(first, later)} if is_merged else models
        for name, model in (models | {"encoder_model": _model(_ENCODER)}).items():
            onnx.save(model, folder / f"{name}.onnx")
        letters = "\u2581abcdefghijklmnopqrstuvwxyz"
        pieces = [
            "<pad>",
            "</s>",
            "<unk>",
            *letters,
            *(a + b for a in letters for b in "aeiounrst"),
        ]
        scored = [(piece, -1.0 - at / 300) for at, piece in enumerate(pieces)]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, 2))
        tokenizer.add_special_tokens(pieces[:3])
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        tokenizer.decoder = tokenizers.decoders.Metaspace()
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "$A </s>", special_tokens=[("</s>", STOP)]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"decoder_start_token_id": START, "eos_token_id": STOP, **settings}
        (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 40}))
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return TinyPair(folder, tokenizer, settings)

    @property
    def package(self):
        return self.folder / "pair.fmem"

    def compiled(self, **options):
        flashmem.compile(self.folder, self.package, **options)
        return self

    def inputs(self, text):
        ids = np.array([self.tokenizer.encode(text).ids])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    def logits(self, inputs, ids):
        """After the last of `ids`."""
        given = {"input_ids": np.array([ids]), "encoder_attention_mask": inputs["attention_mask"]}
        given["encoder_hidden_states"] = run_onnxruntime(_model(_ENCODER), inputs)["y"]
        return run_onnxruntime(_model(_decoder(False)), given)["logits"][0, -1]

    def greedy(self, inputs, count, opening=(START,)):
        """The tokens after `opening`. None of them is the stop token."""
        ids = list(opening)
        for step in range(count):
            logits = self.logits(inputs, ids)
            logits[self.settings.get("suppress_tokens", [])] = -np.inf
            logits[self.settings.get("begin_suppress_tokens", []) * (step == 0)] = -np.inf
            ids.append(int(logits.argmax()))
        assert STOP not in ids
        return ids[len(opening) :]


@pytest.fixture(scope="session")
def tiny_pair(tmp_path_factory):
    return TinyPair.write(tmp_path_factory.mktemp("pair")).compiled()
