"""What a decoder needs: several states, integer images, a table in pages, and attachments."""

import ctypes
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest

from flashmem_tvm.errors import Error
from flashmem_tvm.package import encoding
from flashmem_tvm.package.file import read_program, replace_program
from flashmem_tvm.package.program import Plan
from flashmem_tvm.runtime import Engine, inspect, load
from tests.runtime.packages import WIDTH
from tests.runtime.spy import PHONES
from tests.runtime.stepper import (
    ATTACHMENTS,
    RESERVED_BYTES,
    VECTOR_BYTES,
    CModel,
    call,
    write_stepper,
)
from tests.runtime.test_damage import changed

ADD, HALF = 1, 2


@pytest.fixture
def least(stepper):
    return inspect(stepper.path).min_budget_bytes


@pytest.fixture
def further_bytes(stepper):
    """What a second state costs."""
    return stepper.program.state_bytes + 2 * 256


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("tokens", [1, 16, 40])
@pytest.mark.parametrize("route", ["copy", "mapped"])
def test_integer_images_and_rows_in_pages_are_exact(tmp_path, spy, route, tokens):
    sample = write_stepper(tmp_path / "m.fmem", tokens=tokens)
    spy.phone, spy.pitch_texels = PHONES["mali"], 16
    budget = inspect(sample.path).min_budget_bytes
    with Engine(budget, host=spy.host, upload_route=route) as engine:
        model = engine.load(sample.path)
        for inputs in (sample.inputs, *sample.other_inputs):
            np.testing.assert_array_equal(model.run(inputs)["y"], sample.reference(inputs))
        assert (engine.stats.bytes_mapped > 0) == (route == "mapped")
    assert spy.refusals == 0


def test_states_keep_apart_and_the_models_own_is_one_more(stepper):
    y, other = stepper.expected, stepper.other_inputs[0]
    with CModel(stepper.path) as model:
        first, second = model.state(), model.state()
        for count in (1, 2, 3):
            np.testing.assert_array_equal(model.run(stepper.inputs, ADD, first), count * y)
            found = model.run(other, ADD, second)
            np.testing.assert_array_equal(found, count * stepper.reference(other))
            np.testing.assert_array_equal(model.run(stepper.inputs, ADD), y)
            call("model_reset_state", model.model)
        model.release(first)
        np.testing.assert_array_equal(model.run(stepper.inputs, ADD, model.state()), y)


@pytest.mark.opencl
def test_the_smallest_budget_holds_one_state_and_never_shares_it(stepper, least, further_bytes):
    y = stepper.expected
    with CModel(stepper.path, least) as model:
        model.run(stepper.inputs, ADD)
        with pytest.raises(Error, match=f"beside its own.* at least {least + further_bytes} bytes"):
            model.state()
        call("model_reset_state", model.model)
        state = model.state()
        model.run(stepper.inputs, ADD, state)
        for refused in (model.state, lambda: model.run(stepper.inputs, ADD)):
            with pytest.raises(Error, match=r"too small .* or close a conversation"):
                refused()
        call("model_reset_state", model.model)
        np.testing.assert_array_equal(model.run(stepper.inputs, ADD, state), 2 * y)
        model.release(state)
        np.testing.assert_array_equal(model.run(stepper.inputs, ADD), y)
        assert model.peak_bytes <= least


@pytest.mark.opencl
def test_a_further_state_takes_the_room_of_pages_and_gives_it_back(stepper, least, further_bytes):
    with CModel(stepper.path, least + further_bytes) as model:
        first = model.state()
        model.run(stepper.inputs, 0, first)
        kept_bytes = model.kept_bytes
        assert kept_bytes > stepper.page_bytes
        second = model.state()
        np.testing.assert_array_equal(model.run(stepper.inputs, 0, second), stepper.expected)
        assert model.kept_bytes == 0
        with pytest.raises(Error, match=f"needs at least {least + further_bytes} bytes"):
            call("engine_set_budget", model.engine, least + further_bytes - 1)
        model.release(second)
        model.run(stepper.inputs, 0, first)
        assert model.kept_bytes == kept_bytes


def test_ranges_of_a_state_are_read_and_written(stepper):
    with CModel(stepper.path) as model, CModel(stepper.path) as stranger:
        state, found = model.state(), np.empty(WIDTH, "float32")
        address = found.ctypes.data
        model.run(stepper.inputs, ADD, state)
        call("state_write", state, 1, 8, np.float32([1000]).tobytes(), 4)
        model.run(stepper.inputs, ADD, state)
        call("state_read", state, 1, 4, address, VECTOR_BYTES - 4)
        expected = 2 * stepper.expected[0]
        expected[2] = 1000 + stepper.expected[0, 2]
        np.testing.assert_array_equal(found[:-1], expected[1:])
        for arguments, message in (
            ((2, 0, address, 4), "no buffer 2"),
            ((1, 4, address, VECTOR_BYTES), "too few for offset 4"),
            ((1, (1 << 64) - 4, address, 8), "too few"),
            ((1, 0, 0, 4), "NULL"),
        ):
            for name in ("state_read", "state_write"):
                with pytest.raises(Error, match=message):
                    call(name, state, *arguments)
        with pytest.raises(Error, match="another model's"):
            stranger.run(stepper.inputs, 0, state)
        call("model_close", model.model)
        with pytest.raises(Error, match="is closed"):
            call("state_read", state, 1, 0, address, 4)


def test_a_package_without_state_makes_none(tiny):
    with CModel(tiny.path) as model, pytest.raises(Error, match="keeps no state"):
        model.state()


def test_a_state_can_be_released_from_inside_its_run(stepper, least):
    with CModel(stepper.path, least, read_bytes_per_second=1_000_000) as model:
        state = model.state()
        with pytest.raises(Error, match="state was closed before its run ended"):
            model.run(stepper.inputs, 0, state, lambda: model.release(state))
        np.testing.assert_array_equal(model.run(stepper.inputs, ADD), stepper.expected)


def test_a_callers_memory_uses_the_reserve_and_then_the_budget(stepper, least):
    with CModel(stepper.path, least + 100_000) as model:
        assert model.reserved_bytes == RESERVED_BYTES
        model.run(stepper.inputs)
        call("model_charge", model.model, RESERVED_BYTES - 1)
        call("model_charge", model.model, 100_001)
        for size_bytes, message in ((1, f"at least {least + 100_001} bytes"), (1 << 63, "cannot")):
            with pytest.raises(Error, match=message):
                call("model_charge", model.model, size_bytes)
        np.testing.assert_array_equal(model.run(stepper.inputs), stepper.expected)
        assert model.peak_bytes == least + 100_000
        call("model_refund", model.model, 100_000)
        call("engine_set_budget", model.engine, least)


def test_attachments_tables_and_identity_survive_a_new_plan(tmp_path, stepper, least):
    path = shutil.copyfile(stepper.path, tmp_path / "m.fmem")
    plan = Plan(0, stepper.program.plan.keep_order[::-1], least, (0, 1) * 5)
    replace_program(path, planned := replace(read_program(path), plan=plan, options="{}" * 200))
    assert read_program(path) == planned
    with CModel(stepper.path) as before, CModel(path, least) as after:
        assert after.attachments() == ATTACHMENTS
        assert after.identity == before.identity
        np.testing.assert_array_equal(after.run(stepper.inputs), stepper.expected)
        for index, size_bytes, message in ((3, 3, "has 3 attachments"), (2, 2, "has 3 bytes")):
            with pytest.raises(Error, match=message):
                call("model_read_attachment", after.model, index, (ctypes.c_char * 3)(), size_bytes)
    for field in ("pages.1.checksums.0", "attachments.0.checksum", "entries.0.launches.0.flops"):
        replace_program(path, changed(planned, field, 7))
        with CModel(path) as other:
            assert other.identity != before.identity


def test_damage_to_an_attachment_or_a_rows_checksum_is_found(tmp_path, stepper):
    path = shutil.copyfile(stepper.path, tmp_path / "m.fmem")
    flip(path, stepper.program.attachments[0].file_offset + 20_000)
    flip(path, stepper.program.tables[0].file_offset)
    with CModel(path) as model:
        with pytest.raises(Error, match="an attachment fails its checksum"):
            model.attachments()
        with pytest.raises(Error, match="a table fails its checksum in row 0"):
            model.run(stepper.inputs)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("state_parts.1", 16, "parts cannot sum"),
        ("state_parts.1", 0, "cannot have size 0"),
        ("state_parts", (), "no state for launch"),
        ("tables.0.pages.0", 6, "no page 6"),
        ("tables.0.pages", (2,), "rows in no page"),
        ("tables.0.pages", (2, 0, 1), "rows do not suit page 1"),
        ("tables.0.rows_per_page", 0, "rows do not suit"),
        ("tables.0.rows_per_page", 129, "rows do not suit"),
        ("tables.0.file_offset", 1 << 30, "table does not fit"),
        ("attachments.0.size_bytes", 1 << 30, "attachment does not fit"),
        ("attachments.0.file_offset", 0, "attachment does not fit"),
        ("reserved_bytes", 1 << 40, "cannot be"),
    ],
)
def test_inconsistent_records_are_refused(tmp_path, path, value, message):
    sample = write_stepper(tmp_path / "m.fmem", edit=lambda p: changed(p, path, value))
    with pytest.raises(Error, match=f"is damaged: .*{message}"):
        inspect(sample.path)


@pytest.mark.parametrize("feature", ["integer images", "state parts", "tables in pages"])
def test_a_reader_without_a_feature_refuses_only_packages_that_use_it(
    stepper, tiny, monkeypatch, feature
):
    monkeypatch.delitem(encoding._FEATURES, feature)
    assert read_program(tiny.path) == tiny.program
    with pytest.raises(Error, match=f"needs '{feature}'"):
        read_program(stepper.path)


def test_a_resident_step_makes_few_driver_calls_and_no_event(tmp_path, spy):
    sample = write_stepper(tmp_path / "m.fmem", layers=50)
    with load(sample.path, host=spy.host) as model:
        model.run(sample.inputs)
        spy.calls, events = 0, spy.launch_events
        sample.check(model.run(sample.inputs))
        assert spy.launch_events == events
        # A layer sets only its page and launches. Setting every argument would take 250 calls.
        assert spy.calls <= 2 * 50 + 30


def test_arguments_are_set_again_when_memory_has_been_replaced(tmp_path, spy):
    sample = write_stepper(tmp_path / "m.fmem")
    with Engine(host=spy.host) as engine:
        model, calls = engine.load(sample.path), []
        for replaces in (False, False, True):
            if replaces:  # Its state's handles may come back as anything.
                engine.load(sample.path).close()
            spy.calls = 0
            sample.check(model.run(sample.inputs))
            calls.append(spy.calls)
        assert calls[2] > calls[1]


@pytest.mark.opencl
def test_stepping_keeps_a_slow_flash_busy_and_kept_pages_through_other_entries(tmp_path):
    sample = write_stepper(tmp_path / "m.fmem", layers=16, rows=1024)
    page_bytes, rate = sample.program.pages[0].size_bytes, 20_000_000
    with CModel(sample.path, inspect(sample.path).min_budget_bytes + 9 * page_bytes, rate) as model:
        state = model.state()
        for entry in (HALF, 0, 0):
            model.run(sample.inputs, entry, state)
        kept_pages = model.kept_bytes // page_bytes
        assert 4 <= kept_pages < 10
        step_bytes = (16 - kept_pages) * page_bytes

        def step():
            start = time.perf_counter()
            time.sleep(page_bytes / rate * 2)  # The caller's own work, a fifth of the reads.
            np.testing.assert_array_equal(model.run(sample.inputs, 0, state), sample.expected)
            return time.perf_counter() - start

        assert min(step() for _ in range(6)) < 1.1 * step_bytes / rate
        for entry in (HALF, ADD, HALF):
            model.run(sample.inputs, entry, state)
            assert model.kept_bytes // page_bytes == kept_pages
        before = model.bytes_read
        model.run(sample.inputs, 0, state)
        assert model.bytes_read - before <= step_bytes + 2 * VECTOR_BYTES
