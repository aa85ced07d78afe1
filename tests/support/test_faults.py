"""Which exceptions `flashmem.compile` turns into errors of its own."""

import pytest

import flashmem_tvm as flashmem
from tests.small_models import dense


@pytest.fixture(autouse=True)
def faults_stay_raw():
    """Here they do not."""


def test_a_fault_becomes_an_error_that_keeps_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("flashmem_tvm.passes.Legalize", lambda: {}["absent"])
    with pytest.raises(flashmem.Error, match=r"KeyError: 'absent'.*report") as caught:
        flashmem.compile(dense(1)[0], tmp_path / "m.fmem")
    assert isinstance(caught.value.__cause__, KeyError)


def test_the_callers_own_exception_comes_back_as_it_is(tmp_path):
    with pytest.raises(ZeroDivisionError):
        flashmem.compile(dense(1)[0], tmp_path / "m.fmem", progress=lambda *_: 1 / 0)
    assert not list(tmp_path.iterdir())
