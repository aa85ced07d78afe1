"""What running a package does to the process around it: its forks, and its imports."""

import subprocess
import sys
import textwrap

import pytest

import flashmem_tvm as flashmem
from tests.small_models import dense

START = """
import os, sys, numpy as np, flashmem_tvm as flashmem
PATH, X = sys.argv[1], {"x": np.ones((4, 64), "float32")}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    package = tmp_path_factory.mktemp("processes") / "m.fmem"
    flashmem.compile(dense(2)[0], package)

    def run(program):
        command = [sys.executable, "-c", START + textwrap.dedent(program), package]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


def test_a_forked_child_is_told_to_spawn_and_exits_cleanly(run):
    lines = run("""
        import signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def in_child(*calls):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                for call in calls:
                    try:
                        call()
                    except flashmem.Error as error:
                        print("spawn" in str(error), flush=True)
                sys.exit()
            print("status", os.waitpid(child, 0)[1], flush=True)

        flashmem.inspect(PATH)
        in_child(lambda: flashmem.load(PATH).run(X))
        model = flashmem.load(PATH)
        before = model.submit(X).result()["y"]
        in_child()
        in_child(lambda: flashmem.inspect(PATH), model.close)
        uses = [lambda: model.run(X), lambda: model.submit(X), lambda: flashmem.load(PATH)]
        in_child(*uses, model.prefetch, model.reset_state, flashmem.devices)
        print(np.array_equal(before, model.run(X)["y"]))
    """)
    assert lines == [*["status 0"] * 3, *["True"] * 6, "status 0", "True"]


def test_pytorch_is_not_imported_and_works_with_tvm_ffi_afterwards(run, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    lines = run("""
        model = flashmem.load(PATH)
        before = model.run(X)["y"]
        print([name for name in sys.modules if name.split(".")[0] == "torch"])

        import torch, tvm_ffi
        same = tvm_ffi.get_global_func("ffi.Array")
        print(*same(torch.bfloat16, torch.int64), tvm_ffi.convert(torch.float16))
        print(torch.from_dlpack(same(torch.arange(3))[0]).tolist())
        print(type(tvm_ffi.use_torch_stream()).__name__)
        print(np.array_equal(before, model.run({"x": torch.ones(4, 64)})["y"]))
    """)
    assert lines == ["[]", "bfloat16 int64 float16", "[0, 1, 2]", "TorchStreamContext", "True"]
