"""Profiles and tuning records, after someone has edited them."""

import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.profiling.estimates import ESTIMATES
from flashmem_tvm.profiling.profile import Profile
from flashmem_tvm.support.notices import Notice
from flashmem_tvm.tuning.records import Records

PROFILE = ESTIMATES["mali-g78"]


def edited(path, old, new, encoding="utf-8"):
    PROFILE.save(path)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new), encoding, newline="\r\n")
    return Profile.read(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_another_spelling_gives_the_same_profile(encoding, tmp_path):
    readers = f'"readers": {PROFILE.readers}'
    assert edited(tmp_path / "p", readers, f"{readers}.0", encoding) == PROFILE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"estimated": true', '"estimated": true,', "not JSON at line 5"),
        ('"estimated"', '"estimate"', "profile.estimated is missing"),
        ('"version": 1', '"version": "1"', "version is in quotes"),
        ('"readers": ', '"readers": 1.5, "old": ', "readers must be a whole number"),
    ],
)
def test_a_slip_is_named(old, new, message, tmp_path):
    with pytest.raises(Error, match=message):
        edited(tmp_path / "p", old, new)


def test_a_line_of_records_that_is_skipped_is_named(tmp_path):
    path = Records.for_device(tmp_path, "a").path
    trial = '{"kind": "trial", "workload": "w", "setting": {}, "ms": 2}'
    path.write_text("\n".join([path.read_text(), "", f"{trial},", trial]))
    with pytest.warns(Notice, match="skipped: 3$"):
        assert len(Records(path).trials["w"]) == 1
