"""The processor that kernels are compiled for."""

import functools
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int  # FP32 values in a vector register
    registers: int
    converts_fp16: bool
    look_up: str | None  # the intrinsic that looks a register of bytes up in a table of 16
    per_lane: int = 1  # steps of K in a lane of a factor: one FP32 value, or two of BF16

    @property
    def family(self) -> str:
        return _family_of(self.triple)

    @property
    def has_avx512(self) -> bool:
        return self.lanes == 16

    @property
    def has_vbmi(self) -> bool:
        return "+avx512vbmi" in self.features.split(",")


def _family_of(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def target_of(triple: str, cpu: str, features: dict[str, bool]) -> Target:
    listed = ",".join(("+" if present else "-") + name for name, present in sorted(features.items()))
    if _family_of(triple) == "aarch64":
        return Target(triple, cpu, listed, 4, 32, True, "llvm.aarch64.neon.tbl1.v16i8")
    has_f16c = features.get("f16c", False)
    if features.get("avx512bw"):
        # Zen multiplies pairs as fast as single values. SSE4a tells AMD's processors from Intel's, which are untried.
        pairs = all(map(features.get, ("avx512bf16", "avx512vbmi", "sse4a")))
        return Target(triple, cpu, listed, 16, 32, has_f16c, "llvm.x86.avx512.pshuf.b.512", 1 + pairs)
    if features.get("avx2"):
        return Target(triple, cpu, listed, 8, 16, has_f16c, "llvm.x86.avx2.pshuf.b")
    return Target(triple, cpu, listed, 4, 16, has_f16c, "llvm.x86.ssse3.pshuf.b.128" if features.get("ssse3") else None)


@functools.cache
def host() -> Target:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask every operating system
        features = {}
    return target_of(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
