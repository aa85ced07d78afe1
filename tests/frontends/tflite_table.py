"""Writes the TFLite section of docs/operators.md, and leaves the rest of the page as it is.

python -m tests.frontends.tflite_table
"""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

from ai_edge_litert.schema_py_generated import BuiltinOperator

from flashmem_tvm.frontends.tflite_format.call import TRANSLATORS
from flashmem_tvm.frontends.tflite_format.coverage import REFUSED, limits_of
from flashmem_tvm.frontends.tflite_format.walk import STEPS

_NO_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
_STABLEHLO = "it is StableHLO, which converters rewrite as the operators above where they can"
_SECTION = """\
## TFLite

FlashMem compiles {supported} of the {total} builtin operators.
`python -m tests.frontends.tflite_table` writes this section from the front end's tables.
`make test-slow` compares the operators with LiteRT on seeded sizes, types and options, and
`make explore` draws more. [Models](models.md#from-litert) covers signatures and variables.

These have no limit of their own:

{plain}

| Operators | Limits |
|---|---|
{limited}

These are refused by name, as are TensorFlow's `Flex` operators and every custom operator but
{custom}.

| Operators | Why |
|---|---|
{refused}
"""


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def _rows(groups):
    return "\n".join(f"| {_listed(names)} | {text} |" for text, names in groups.items())


def section() -> str:
    builtin = {name for name in vars(BuiltinOperator) if name.isupper()} - _NO_OPERATORS
    supported, limited, refused = {*TRANSLATORS, *STEPS}, defaultdict(list), defaultdict(list)
    for name in sorted(builtin):
        if name in supported:
            limited[" ".join(limits_of(name))].append(name)
        else:
            reason = REFUSED.get(name, _STABLEHLO) if "STABLEHLO" in name else REFUSED[name]
            refused[f"{reason[0].upper()}{reason[1:]}."].append(name)
    return _SECTION.format(
        supported=len(supported & builtin),
        total=len(builtin),
        plain=textwrap.fill(_listed(limited.pop("")) + ".", 100),
        limited=_rows(limited),
        custom=_listed(supported - builtin),
        refused=_rows(refused),
    )


if __name__ == "__main__":
    page = Path("docs/operators.md")
    page.write_text(re.sub(r"(?ms)^## TFLite$.*?(?=\n## )", lambda _: section(), page.read_text()))
