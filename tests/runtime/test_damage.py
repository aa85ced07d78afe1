"""A damaged or inconsistent package gives an error, never a crash or a wrong answer."""

import os
import shutil
import struct
import time
from dataclasses import replace

import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.package.program import Argument, ArgumentKind, Format, Origin
from flashmem_tvm.runtime import Engine, inspect, load
from tests.runtime.packages import WIDTH, write_chain, write_paths


@pytest.fixture
def copy(tmp_path, tiny):
    return shutil.copyfile(tiny.path, tmp_path / "copy.fmem")


def flip(path, offset):
    with path.open("r+b", buffering=0) as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << offset % 8]), offset)


def test_flipping_any_byte_of_the_header_or_program_is_refused(copy):
    (program_at,) = struct.unpack_from("<Q", copy.read_bytes(), 24)
    for offset in (*range(56), *range(program_at, copy.stat().st_size)):
        flip(copy, offset)
        with pytest.raises(Error, match=r"is damaged|format version|not a FlashMem package"):
            inspect(copy)
        flip(copy, offset)


def test_flipping_any_byte_of_a_page_or_a_used_row_fails_the_run(copy, tiny):
    row_at = tiny.program.tables[0].file_offset + tiny.inputs["ids"][0, 0] * tiny.row_bytes
    offsets = [*range(row_at, row_at + tiny.row_bytes)]
    for page in tiny.program.pages[:3]:  # The fourth is kept, and so read only once.
        end = page.file_offset + page.size_bytes
        offsets += [*range(page.file_offset, end, 13), end - 1]
    with load(copy, inspect(copy).min_budget_bytes, read_mode="buffered") as model:
        model.run(tiny.inputs)
        for offset in offsets:
            flip(copy, offset)
            with pytest.raises(Error, match=r"copy\.fmem is damaged: .* fails its checksum"):
                model.run(tiny.inputs)
            flip(copy, offset)
            tiny.check(model.run(tiny.inputs))


def test_a_damaged_kept_page_fails_every_run_until_it_is_mended(copy, tiny):
    flip(copy, tiny.program.pages[3].file_offset)
    with load(copy) as model:
        for _ in range(2):
            with pytest.raises(Error, match="a page fails its checksum"):
                model.run(tiny.inputs)
        flip(copy, tiny.program.pages[3].file_offset)
        tiny.check(model.run(tiny.inputs))


def test_truncating_anywhere_is_refused(copy):
    size = copy.stat().st_size
    for length in (
        *range(size - 1, size - 2000, -1),
        *range(size - 2000, 64, -509),
        *range(64, -1, -1),
    ):
        os.truncate(copy, length)
        with pytest.raises(Error, match="is truncated" if length >= 8 else "not a FlashMem"):
            inspect(copy)


def test_a_file_truncated_in_mid_run_fails_and_one_replaced_does_not(tmp_path, chain):
    path = shutil.copyfile(chain.path, tmp_path / "m.fmem")
    with (
        load(path, inspect(path).min_budget_bytes, read_rate="5MB/s") as model,
        path.open("r+b") as old,
    ):
        future = model.submit(chain.inputs)
        os.replace(write_chain(tmp_path / "other.fmem", seed=9).path, path)
        chain.check(future.result(30))
        futures = [model.submit(chain.inputs) for _ in range(8)]
        time.sleep(0.02)
        old.truncate(100_000)
        failure = next(filter(None, (each.exception(30) for each in futures)))
        assert isinstance(failure, Error) and "truncated while in use" in str(failure)


def test_a_newer_version_and_other_files_are_refused_by_name(tmp_path, copy):
    with copy.open("r+b") as file:
        file.write(b"FLASHMEM" + struct.pack("<Q", 7))
    with pytest.raises(Error, match="has format version 7 and this release reads versions 1 to 2"):
        load(copy)
    copy.write_text("<!DOCTYPE html>" * 10)
    with pytest.raises(Error, match="is not a FlashMem package"):
        load(copy)
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(Error, match="is not a regular file"):
            load(path)


def changed(record, path, value):
    """A copy of `record` with `value` at a dotted path of fields and indices."""
    step, _, rest = path.partition(".")
    if step.isdigit():
        item = changed(record[int(step)], rest, value) if rest else value
        return (*record[: int(step)], item, *record[int(step) + 1 :])
    return replace(record, **{step: changed(getattr(record, step), rest, value) if rest else value})


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("chunk_bytes", 0, "chunk size"),
        ("chunk_bytes", 20_000, "chunk size"),
        ("state_bytes", 1 << 63, "cannot be"),
        ("weight_bytes", 1 << 64, "overflows"),
        ("kernels.0.group_size", 0, "group size is missing"),
        ("kernels.0.name", "add", "name repeats"),
        ("slot_classes.0.format", 5, "cannot be 5"),
        ("slot_classes.0.format", Format.BUFFER, "width"),
        ("slot_classes.0.width_texels", 3, "width"),
        ("slot_classes.0.capacity_bytes", 256, "does not suit its class"),
        ("pages.0.slot_class", 2, "no slot class 2"),
        ("pages.0.file_offset", (1 << 64) - (16 << 10), "does not fit"),
        ("pages.0.file_offset", 0, "does not fit"),
        ("pages.0.size_bytes", 100, "does not suit its class"),
        ("pages.0.checksums", (), "checksums"),
        ("tables.0.rows", 1 << 35, "table does not fit"),
        ("tables.0.row_bytes", 0, "table does not fit"),
        ("entries", (), "number of entries"),
        ("entries.0.arena_bytes", 100, "leaves the arena"),
        ("entries.0.inputs.0.shape", (1 << 32, 1 << 32), "too large"),
        ("entries.0.inputs.0.dtype", "float128", "unknown dtype"),
        ("entries.0.inputs.1.dtype", "float32", "needs int32 or int64"),
        ("entries.0.outputs.0.arena_offset", 1 << 20, "leaves the arena"),
        ("entries.0.lookups.0.table", 1, "no table 1"),
        ("entries.0.lookups.0.input", 2, "no input 2"),
        ("entries.0.lookups.0.arena_offset", 1200, "lookup leaves the arena"),
        ("entries.0.guards.0.arena_offset", 1 << 20, "guard leaves the arena"),
        ("entries.0.visits.1.page", 4, "no page 4"),
        ("entries.0.visits.1.page", 3, "visits overlap"),
        ("entries.0.visits.1.first_launch", 0, "out of order"),
        ("entries.0.visits.3.last_launch", 99, "out of order or range"),
        ("entries.0.launches.2.kernel", 3, "no kernel 3"),
        ("entries.0.launches.2.groups", 0, "no work groups"),
        ("entries.0.launches.2.arguments.1.value", 1 << 31, "cannot be"),
        ("entries.0.launches.2.arguments.2.value", 2, "used outside its visit"),
        ("entries.0.launches.2.arguments.2.value", 99, "used outside its visit"),
        ("entries.0.launches.2.arguments.0", Argument(ArgumentKind.STATE), "no state"),
        ("entries.0.launches.2.arguments.1", Argument(ArgumentKind.INPUT_SCALAR), "one-element"),
        ("entries.0.launches.2.arguments", (), "wrong number of arguments"),
        ("plan.keep_order", (0, 1, 2), "keep order"),
        ("plan.keep_order", (0, 1, 2, 2), "keep order"),
    ],
)
def test_an_inconsistent_program_is_refused(tmp_path, path, value, message):
    sample = write_chain(
        tmp_path / "m.fmem", layers=3, rows=8, tokens=1, edit=lambda p: changed(p, path, value)
    )
    with pytest.raises(Error, match=f"is damaged: .*{message}"):
        load(sample.path)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("variables.0.low", 25, "no value is in the range of variable 0"),
        ("variables.0.input", 2, "no input 2"),
        ("variables.0.axis", 2, "no size or value for variable 0"),
        ("variables.0.origin", Origin.VALUE, "no size or value for variable 0"),
        ("variables.0.origin", 3, "cannot be 3"),
        ("terms.0.a", 3, "no variable 3"),
        ("terms.3.a", 1 << 63, "cannot be"),
        ("terms.7.b", 7, "not earlier than term 7"),
        ("terms.7.a", 1 << 32, "not earlier than term 7"),
        ("terms.7.operation", 9, "cannot be 9"),
        ("inputs.1.sizes", (0,), "sizes cannot number 1"),
        ("outputs.0.sizes.1", 99, "no term 99"),
        ("outputs.0.arena_offset", 1 << 20, "tensor leaves the arena"),
        ("lookups.0.arena_offset", 1 << 20, "lookup leaves the arena"),
        ("launches.1.arguments.3.value", 99, "no term 99"),
        ("launches.1.arguments.3", Argument(ArgumentKind.INPUT_SCALAR, 1), "one-element"),
        ("launches.11.live.groups", 99, "no term 99"),
        ("launches.11.live.flops", 99, "no term 99"),
        ("steps.0.term", 99, "no term 99"),
        ("steps.1.lookup", 1, "no lookup 1"),
        ("steps.2.count", 2, "do not cover the launches"),
        ("steps.3.count", 3, "runs out of variables"),
        ("steps.3.count", 0, "read-back is empty"),
        ("steps.3.variable", 0, "cannot set variable 0"),
        ("steps.3.arena_offset", 1 << 20, "read-back is empty or leaves the arena"),
        ("steps.5.variable", 3, "runs out of variables"),
        ("steps.5.term", 99, "no term 99"),
        ("steps.6.step", 19, "no step 19"),
        ("steps.6.term", 99, "no term 99"),
        ("visits.2.last_launch", 5, "spans a jump or its target for page 2"),
        ("visits.5.last_launch", 8, "spans a jump or its target for page 5"),
    ],
)
def test_inconsistent_steps_and_sizes_are_refused(tmp_path, path, value, message):
    sample = write_paths(tmp_path / "m.fmem", edit=lambda p: changed(p, f"entries.0.{path}", value))
    with pytest.raises(Error, match=f"is damaged: .*{message}"):
        inspect(sample.path)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("kernels.0.source", "not OpenCL", "cannot compile the package's kernels"),
        ("kernels.0.group_size", 1 << 30, "needs a work group size of 1073741824"),
        ("kernels.0.local_bytes", 1 << 35, "needs local memory"),
        ("entries.0.arena_bytes", 1 << 36, "needs an allocation"),
    ],
)
def test_what_the_device_cannot_run_is_refused_at_load(tmp_path, spy, tiny, path, value, message):
    sample = write_chain(tmp_path / "m.fmem", edit=lambda p: changed(p, path, value))
    with Engine(host=spy.host) as engine:
        if message.endswith("allocation") and engine.device.limits.max_allocation_bytes >= value:
            pytest.skip("this device allows the largest allocation that a package can ask for")
        with pytest.raises(Error, match=message):
            engine.load(sample.path)
        assert engine.stats.models == spy.device_bytes == 0
        tiny.check(engine.load(tiny.path).run(tiny.inputs))


def test_image_and_kernel_limits_are_checked_at_load(chain, spy):
    spy.max_image_height = 255
    with pytest.raises(Error, match=r"needs an image height of 256 and .* allows 255"):
        load(chain.path, host=spy.host)
    spy.max_image_height, spy.max_kernel_group_size = 0, WIDTH // 8
    with pytest.raises(Error, match=r"needs a kernel's work group size of 16 and .* allows 8"):
        load(chain.path, host=spy.host)
