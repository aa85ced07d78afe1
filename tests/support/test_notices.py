"""How notices reach a user."""

import warnings

import pytest

from flashmem_tvm.support.notices import notify, printed_as_notes


def test_a_command_prints_each_notice_once_as_a_line_and_leaves_other_warnings(capsys):
    with pytest.warns(RuntimeWarning) as caught, printed_as_notes():
        for message in ("one:\n  and more", "two", "two"):
            notify(message)
        warnings.warn("another's", RuntimeWarning, stacklevel=1)
    assert capsys.readouterr() == ("", "note: one: and more\nnote: two\n")
    assert len(caught) == 1
