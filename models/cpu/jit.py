"""Compiles kernels, keeps their machine code on disk, and loads it."""

import contextlib
import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from mlxrunner.models.cpu import ir
from mlxrunner.models.cpu.target import Target

# Every kernel is f(arguments, step or row, counter, thread): see runtime.py.
_PARAMETERS = (ir.PTR, ir.PTR, ir.PTR, ir.I64)
Kernel = tuple[Any, ...]  # a function that emits the kernel, then the constants that it is specialised on


@cache
def _source_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + llvmlite.__version__.encode()).hexdigest()[:16]


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlxrunner" / "kernels" / _source_digest()


class Compiler:
    def __init__(self, target: Target) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.target = target
        self._machine = self._new_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._new_machine())
        self._addresses: dict[Kernel, int] = {}

    def _new_machine(self) -> Any:
        triple = llvm.Target.from_triple(llvm.get_process_triple())
        return triple.create_target_machine(cpu=self.target.cpu, features=self.target.features, opt=2, jit=True)

    def address(self, kernel: Kernel) -> int:
        if kernel not in self._addresses:
            function, *constants = kernel
            digest = hashlib.sha256(repr((function.__module__, constants, self.target)).encode()).hexdigest()[:20]
            name = f"{function.__name__}_{digest}"
            code = _cached(_cache_folder() / name, lambda: self._machine.emit_object(self._optimised(name, kernel)))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self._addresses[kernel] = self._engine.get_function_address(name)
        return self._addresses[kernel]

    def function(self, kernel: Kernel) -> Callable[[int, int, int, int], int]:
        """The kernel as a Python callable that releases the GIL."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)(self.address(kernel))

    def _optimised(self, name: str, kernel: Kernel) -> Any:
        module = llvm.parse_assembly(ir.emit(name, self.target, _PARAMETERS, partial(kernel[0], *kernel[1:])))
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        # Kernels are vectorised and unrolled by hand, for the registers that there are.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        options.loop_interleaving = False
        passes = llvm.create_pass_builder(self._machine, options)
        passes.getModulePassManager().run(module, passes)
        return module


@cache
def compiler(target: Target) -> Compiler:
    """One for the life of the process, since threads may be running its code."""
    return Compiler(target)


def _cached(path: Path, make: Callable[[], bytes]) -> bytes:
    """A file holds a checksum and the code. A damaged file is made again; an unwritable folder only costs time."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    return code
