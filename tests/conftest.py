import gc
import os
import signal
from pathlib import Path

import pytest

from tests.vulkan import mode

# Otherwise tvm_ffi, finding torch installed, tries to build an extension for it.
os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")


def pytest_configure(config):
    if mode.ON_VULKAN:
        mode.enter()
    # `make test-phones` runs the compiler's tests again, with a phone as the default target.
    if target := os.environ.get("FLASHMEM_TEST_TARGET"):
        import flashmem_tvm

        flashmem_tvm.compile.__kwdefaults__["target"] = target
    # PoCL spends most of a small test optimising kernels that then run for a millisecond, and would
    # compile each one again for its work group's size.
    if config.option.markexpr == "not full_size":
        os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
        os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


def pytest_collection_modifyitems(items):
    if mode.ON_VULKAN:
        items[:] = (
            each
            for each in items
            if "spy" not in each.fixturenames and not each.get_closest_marker("opencl")
        )


def pytest_collection_finish():
    """Going through all that PyTorch and TVM import would stall a test that watches a run."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.passed and mode.is_complaint(report.capstdout):
        report.outcome, report.longrepr = "failed", report.capstdout[:4000]
    return report


@pytest.fixture(autouse=True)
def faults_stay_raw(monkeypatch):
    """Else a test could take a crash of the compiler's for a refusal."""
    monkeypatch.setattr("flashmem_tvm.support.faults._as_error", lambda _, fault: fault)


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A suite that a shell starts in the background ignores it, and so would its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def children_lack_torch():
    """PyTorch is an extra. Where it is installed, TVM takes seconds to import it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "without_torch"), prepend=os.pathsep)
        yield
