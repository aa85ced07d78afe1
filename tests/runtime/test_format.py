"""Format version 2 can grow, and version 1 stays what it was."""

import shutil
import struct
from dataclasses import is_dataclass, replace

import pytest
from xxhash import xxh64_intdigest

from flashmem_tvm.errors import Error
from flashmem_tvm.package import encoding
from flashmem_tvm.package import program as records
from flashmem_tvm.package.encoding import Section, encode, encode_value
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.package.program import Plan, Program
from flashmem_tvm.runtime import inspect, load
from tests.runtime.spy import PHONES


def write_program_bytes(path, data, version):
    with open(path, "r+b") as file:
        (offset,) = struct.unpack_from("<Q", file.read(32), 24)
        sizes = (offset + len(data), offset, len(data), xxh64_intdigest(data))
        header = b"FLASHMEM" + struct.pack("<5Q", version, *sizes)
        file.seek(0)
        file.write(header + struct.pack("<Q", xxh64_intdigest(header)))
        file.seek(offset)
        file.write(data)
        file.truncate()


def write_version_1(path, program):
    write_program_bytes(path, encode(program, 1), 1)


def write_sections(path, *sections):
    write_program_bytes(path, encode_value(sections, tuple[Section, ...], 2), 2)


def section_of(program):
    return Section("program", True, encode_value(program, Program, 2))


def version_of(path):
    return struct.unpack_from("<Q", path.read_bytes(), 8)[0]


@pytest.fixture
def copy(tmp_path, paths):
    return shutil.copyfile(paths.path, tmp_path / "copy.fmem")


def assert_works_and_is_left_whole(path, sample, unknown):
    assert read_program(path) == sample.program
    with load(path) as model:
        sample.check(model.run(sample.inputs))
    before = path.read_bytes()
    with pytest.raises(Error, match=f"holds {unknown}, which this release .* would lose"):
        replace_program(path, sample.program)
    assert path.read_bytes() == before


def test_both_readers_skip_a_section_that_they_do_not_know(copy, paths):
    before, after = Section("tokenizer", False, b"\xff" * 300), Section("spirv", False, b"")
    write_sections(copy, before, section_of(paths.program), after)
    assert_works_and_is_left_whole(copy, paths, "the section 'tokenizer'")


def test_both_readers_skip_fields_that_they_do_not_know_in_every_record(copy, paths, monkeypatch):
    known = encoding._fields
    with monkeypatch.context() as patch:
        later = ("choices", tuple[int, ...])
        patch.setattr(encoding, "_fields", lambda *record: [*known(*record), later])
        for record in filter(is_dataclass, (Section, *vars(records).values())):
            patch.setattr(record, "choices", (300, 2), raising=False)
        write_sections(copy, section_of(paths.program))
    assert copy.stat().st_size > paths.path.stat().st_size + 500
    assert_works_and_is_left_whole(copy, paths, r"a field of the record \w+")


@pytest.mark.parametrize("read", [inspect, read_program])
def test_a_need_that_a_reader_does_not_know_is_refused_by_name(copy, paths, read):
    unreadable = Section("program", True, b"\xff")  # as with a kind of step that came later
    write_sections(copy, unreadable, Section("sparse tiles", True, b""))
    with pytest.raises(Error, match="needs 'sparse tiles', which this release does not know; upg"):
        read(copy)
    for sections in ((), (unreadable,), (section_of(paths.program),) * 2):
        write_sections(copy, *sections)
        with pytest.raises(Error, match="is damaged"):
            read(copy)


@pytest.mark.opencl
def test_a_version_1_package_stays_so_until_its_program_needs_more(tmp_path, tiny):
    path = shutil.copyfile(tiny.path, tmp_path / "old.fmem")
    assert version_of(path) == 2
    write_version_1(path, tiny.program)
    least = inspect(path).min_budget_bytes
    planned = replace(tiny.program, plan=Plan(0, tiny.program.plan.keep_order, 1, (0, 1)))
    replace_program(path, planned)
    assert (version_of(path), read_program(path)) == (1, planned)
    with load(path, least) as model:
        tiny.check(model.run(tiny.inputs))
        assert model.info.min_budget_bytes == least
    replace_program(path, newer := replace(planned, half_arithmetic=True))
    assert (version_of(path), read_program(path)) == (2, newer)


def test_version_1_asks_for_half_arithmetic_in_its_prelude(tmp_path, tiny, spy):
    path = shutil.copyfile(tiny.path, tmp_path / "old.fmem")
    pragma = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"
    write_version_1(path, replace(tiny.program, prelude=pragma + tiny.program.prelude))
    assert read_program(path).half_arithmetic
    spy.phone = PHONES["adreno"]
    with pytest.raises(Error, match="computes in half precision"):
        load(path, host=spy.host)
