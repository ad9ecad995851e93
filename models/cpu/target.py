"""The processor that kernels are compiled for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    lanes: int  # 32-bit elements in a vector
    registers: int
    dot: str  # how integer products are summed: "vnni", "madd" or "portable"
    spare_adders: bool = False  # vector adders that work beside the VNNI multipliers, as AMD's do


def named_target(name: str) -> Target:
    """ "avx512", "avx2" and "portable" use only what the name says; "portable-16" has AVX-512's shapes on any CPU."""
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    targets = {
        "avx512": Target("cascadelake", "", 16, 32, "vnni"),
        "avx2": Target("haswell", "", 8, 16, "madd"),
        "portable": Target(cpu, features, 4, 16, "portable"),
        "portable-16": Target(cpu, features, 16, 32, "portable"),
    }
    if name not in targets:
        raise ValueError(f"MLXRUNNER_CPU must be one of {', '.join(targets)}, not {name!r}")
    return targets[name]


@cache
def host_target() -> Target:
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    if features.get("avx512bw") and features.get("avx512vl"):
        vnni = bool(features.get("avx512vnni"))
        return Target(cpu, features.flatten(), 16, 32, "vnni" if vnni else "madd", vnni and cpu.startswith("znver"))
    if features.get("avx2") and features.get("fma"):
        return Target(cpu, features.flatten(), 8, 16, "vnni" if features.get("avxvnni") else "madd")
    return Target(cpu, features.flatten(), 4, 32 if features.get("neon") else 16, "portable")


def chosen_target() -> Target:
    name = os.environ.get("MLXRUNNER_CPU")
    return named_target(name) if name else host_target()
