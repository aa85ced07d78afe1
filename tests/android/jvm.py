"""Builds the Android library for this machine's JVM, and runs programs on it.

`platform` stands in for the few Android classes that the library and the sample use.
"""

import json
import re
import shutil
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

from flashmem_tvm.runtime.toolchain import library
from tests.runtime.builds import ROOT

ANDROID, HERE = ROOT / "android", Path(__file__).parent
LIBRARY = "libflashmem_jni.so"


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@dataclass(frozen=True)
class Jvm:
    folder: Path

    @property
    def classes(self) -> Path:
        return self.folder / "classes"

    def build(self, *cmake_options: str) -> "Jvm":
        project = ROOT / "runtime/bindings/jni"
        call("cmake", "-S", project, "-B", self.folder, "-DCMAKE_CXX_FLAGS=-Werror", *cmake_options)
        call("cmake", "--build", self.folder, "--parallel", 2)
        javac = ["javac", "-d", self.classes, "-Werror"]
        shipped = [*(ANDROID / "flashmem").rglob("*.java"), *(HERE / "platform").rglob("*.java")]
        call(*javac, "--release", 8, "-Xlint:all,-options", *shipped)
        call(*javac, "-cp", self.classes, *(HERE / "java").glob("*.java"))
        return self

    def build_on_installed_runtime(self) -> "Jvm":
        archive = library("flashmem_static")
        return self.build(f"-DFLASHMEM_ARCHIVE={archive}", "-DCMAKE_BUILD_TYPE=None")

    def run(self, *arguments: object, classes: str = "") -> str:
        """All that the program prints, which includes any complaint of -Xcheck:jni."""
        options = ["-Xcheck:jni", f"-Djava.library.path={self.folder}", "-XX:+UseSerialGC"]
        options += ["-Xmx32m", "--add-opens=java.base/java.io=ALL-UNNAMED"]
        # The optimising compiler would hide garbage by escape analysis, and make some of its own
        # by interning a class's strings.
        options += ["-XX:TieredStopAtLevel=1"]
        # PoCL's LLVM replaces the JVM's signal handlers unless they are chained, as Android's are.
        chaining = Path(shutil.which("java")).resolve().parents[1] / "lib/libjsig.so"
        return call(
            "env",
            f"LD_PRELOAD={chaining}",
            "java",
            *options,
            "-cp",
            classes or self.classes,
            *arguments,
        )

    def encoded(self, package: Path, count: int, inputs: dict) -> list[int]:
        """A conversation's tokens, after it has encoded `inputs` and generated."""
        for name, array in inputs.items():
            array.tofile(self.folder / name)
        return json.loads(self.run("Encoding", package, count, *(self.folder / n for n in inputs)))


def cases(program: str) -> list[str]:
    return re.findall(r"^  void (\w+)\(\)", (HERE / f"java/{program}.java").read_text(), re.M)


def measurements(output: str) -> dict[str, dict[str, int]]:
    """What Garbage.measure printed, by way of running. Any other line is a failure."""
    return {line.pop("way"): line for line in map(json.loads, output.splitlines())}


def asset_options(package: Path, folder: Path, name: str = "model.fmem") -> list[str]:
    """Stores a package in a zip file, and tells the stand-in AssetManager where."""
    apk = folder / "app.apk"
    with zipfile.ZipFile(apk, "w") as archive:
        archive.write(package, f"assets/{name}")
    offset = apk.read_bytes().index(b"FLASHMEM")
    assert offset % 4096 != 0
    facts = {"name": name, "apk": apk, "offset": offset, "length": package.stat().st_size}
    return [f"-Dasset.{key}={value}" for key, value in facts.items()]
