"""The C and Java declarations of the second release."""

import ctypes
import re
from pathlib import Path

import pytest

from flashmem_tvm.runtime import native_dir
from tests.released.second import declarations

HERE = Path(__file__).parent


@pytest.mark.parametrize("language", ["c", "java"])
def test_every_declaration_is_still_there(language):
    today = getattr(declarations, f"of_{language}")()
    old = (HERE / f"{language}.txt").read_text().splitlines()
    assert [line for line in old if line not in today] == []


def test_the_libraries_still_export_every_function():
    text = ctypes.CDLL(str(native_dir() / "lib/libflashmem_text.so"))  # It links the core.
    names = re.findall(r"^function (\w+)", (HERE / "c.txt").read_text(), re.M)
    assert names and [name for name in names if not hasattr(text, name)] == []
