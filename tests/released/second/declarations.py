"""What the C headers and the Java classes declare, as lines that later releases only add to."""

import json
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[3]


def output(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


def of_c():
    """Functions with their types, fields with their places, and the values of constants."""
    header = ROOT / "runtime/include/flashmem_text.h"
    tree = json.loads(output("clang", "-fsyntax-only", "-Xclang", "-ast-dump=json", header))
    lines = []
    for each in tree["inner"]:
        name, members = each.get("name", ""), each.get("inner", [])
        if not name.startswith("flashmem_"):
            continue
        if each["kind"] == "RecordDecl":
            for at, field in enumerate(members):
                lines.append(f"field {name} {at} {field['name']}: {field['type']['qualType']}")
        elif each["kind"] == "EnumDecl":
            lines += [f"constant {one['name']}: {one['inner'][0]['value']}" for one in members]
        else:
            kind = "function" if each["kind"] == "FunctionDecl" else "type"
            lines.append(f"{kind} {name}: {each['type']['qualType']}")
    return lines


def of_java():
    """Public classes, each public member after its class's name."""
    folders = ROOT / "android/flashmem", ROOT / "tests/android/platform"
    with tempfile.TemporaryDirectory() as classes:
        output("javac", "-d", classes, *(path for f in folders for path in f.rglob("*.java")))
        listing = output("javap", "-public", "-constants", *sorted(Path(classes).glob("org/*/*")))
    lines = []
    for block in listing.split("Compiled from")[1:]:
        _, head, *members, _ = block.splitlines()
        if head.startswith("public"):
            name = next(word for word in head.split() if word.startswith("org.flashmem"))
            lines += [head.removesuffix(" {"), *(f"{name}: {each.strip()}" for each in members)]
    return lines
