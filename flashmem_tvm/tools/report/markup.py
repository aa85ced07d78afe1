"""HTML and SVG elements that escape every string they are given."""

import html
from collections.abc import Iterable


class Markup(str):
    """Text that is markup already."""


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """An attribute's underscores become hyphens, apart from one at its end, as in `class_`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(_text(value))}"'
        for key, value in attributes.items()
    )
    if name in ("input", "meta"):
        return Markup(f"<{name}{written}>")
    parts = (each for child in children for each in ([child] if isinstance(child, str) else child))
    content = "".join(each if isinstance(each, Markup) else html.escape(each) for each in parts)
    return Markup(f"<{name}{written}>{content}</{name}>")


def _text(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)
