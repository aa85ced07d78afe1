"""Running Mesa's compilers on drivers that execute nothing, and reading what they print."""

import os
import re
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh64_hexdigest

from benchmarks.phones.loops import Loop, busiest_loop
from flashmem_tvm.errors import Error
from flashmem_tvm.support.atomic import atomic_write

_BATCH = 12


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str  # of the packages that have its driver
    driver: str
    environment: dict[str, str]


GPUS = {
    "adreno": Gpu(
        "Adreno 750", "amd64", "freedreno", {"FD_GPU_ID": "750", "IR3_SHADER_DEBUG": "cs,nocache"}
    ),
    "mali": Gpu(
        "Mali-G610",
        "arm64",
        "panfrost",
        {
            "PAN_GPU_ID": "a867",
            "PAN_I_WANT_A_BROKEN_VULKAN_DRIVER": "1",
            "BIFROST_MESA_DEBUG": "shaderdb",
        },
    ),
}


@dataclass(frozen=True)
class Counts:
    """`spills` has all that a work item keeps in memory for want of registers. Mali has no `loop`.

    `waves` is of 16 on Adreno, and of 2 on Mali.
    """

    instructions: int
    spills: int
    waves: int
    loop: Loop | None


@dataclass(frozen=True)
class Compiler:
    """`roots` is the folder that make-roots.sh filled."""

    roots: Path
    gpu: Gpu

    def counts(self, files: Sequence[Path]) -> dict[Path, Counts]:
        """Code that has a log is not compiled again."""
        missing = list({e.name: e for e in files if not self.log(e).exists()}.values())
        missing.sort(key=lambda each: each.suffix)
        batches = [missing[at : at + _BATCH] for at in range(0, len(missing), _BATCH)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self._compile, batches))
        read = _adreno if self.gpu.driver == "freedreno" else _mali
        return {each: read(self.log(each).read_text()) for each in files}

    def log(self, file: Path) -> Path:
        return self.roots / "logs" / self.gpu.driver / f"{xxh64_hexdigest(file.read_bytes())}.log"

    def version(self) -> str:
        """As its OpenCL driver said, when it last compiled."""
        logs = (self.roots / "logs" / self.gpu.driver).iterdir()
        texts = (each.read_text() for each in sorted(logs, key=os.path.getmtime, reverse=True))
        return next(name for text in texts for name in re.findall(r"Mesa [\d.]+", text))

    @property
    def _libraries(self) -> Path:
        return next((self.roots / self.gpu.architecture / "usr/lib").glob("*-linux-gnu"))

    def _compile(self, files: Sequence[Path]) -> None:
        gpu, root, libraries = self.gpu, self.roots / self.gpu.architecture, self._libraries
        shim = f"{libraries}/lib{gpu.driver}_noop_drm_shim.so"
        command = [next(libraries.glob("ld-linux-*")), "--library-path", libraries]
        command += ["--preload", shim, root / "build_kernels", *files]
        if gpu.architecture == "arm64":
            qemu = self.roots / "amd64/usr/bin/qemu-aarch64"
            command = [qemu, "-cpu", "cortex-a72", "-L", root, *command]
        environment = gpu.environment | {
            "MESA_ROOT": str(root),
            "MESA_SHADER_CACHE_DISABLE": "true",
            "OPENCL_OPTIONS": f"-w -I{next(root.glob('usr/lib/llvm-*/lib/clang/*/include'))}",
            "OCL_ICD_VENDORS": f"{libraries}/libRusticlOpenCL.so.1",
            "RUSTICL_ENABLE": gpu.driver,
            "VK_DRIVER_FILES": str(next(root.glob(f"usr/share/vulkan/icd.d/{gpu.driver}_*"))),
        }
        done = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for file, log in zip(files, done.stdout.split("@kernel ")[1:], strict=False):
            if "@built" in log:
                self.log(file).parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(self.log(file)) as output:
                    output.write(log.encode())
        if failed := [each for each in files if not self.log(each).exists()]:
            raise Error(f"{gpu.name} did not compile {failed[0]}:\n{done.stdout[-1500:]}")


def _last(pattern: str, log: str) -> int:
    """A driver may compile helpers of its own first."""
    return int(re.findall(pattern, log)[-1])


def _private_words(log: str) -> int:
    return sum(int(each) // 4 for each in re.findall(r"@private (\d+)", log))


def _adreno(log: str) -> Counts:
    code = log[log.rindex("Native code") :].replace("MESA: info: ", "")
    spills = max(len(re.findall(r"\b(?:stp|ldp)\.", code)), _private_words(log))
    waves = _last(r"(\d+) max_waves", log)
    return Counts(_last(r"(\d+) instr,", log), spills, waves, busiest_loop(code))


def _mali(log: str) -> Counts:
    spills = max(_last(r"(\d+):\d+ spills", log), _private_words(log))
    return Counts(_last(r"(\d+) instrs", log), spills, _last(r"(\d+) threads", log), None)
