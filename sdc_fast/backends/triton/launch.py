"""Compile a kernel, load it, and launch it with everything fixed but its pointers.

Triton's ``kernel[grid](...)`` works out on every call which compilation the arguments need, and on small layers that
takes longer than the kernel. Here a `Program` names the compilation beforehand, so it can also be built with no
operands and no GPU.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdc_fast.backends.base import ALIGNMENT, round_up
from sdc_fast.backends.triton import device
from sdc_fast.backends.triton.layer import LayerConstants

# Grids are one-dimensional, because the other two dimensions stop at 65,535.
MAX_GRID = 2**31 - 1
# These small operands are read where they lie, at any alignment.
UNALIGNED = ("levels", "table", "bias")
POINTER_TYPES = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64"}

# Takes the kernel's tensors, and starts it on the current stream.
Launch = Callable[..., None]


class Program(NamedTuple):
    """One compilation. Every kernel takes pointers, then sizes, then ``layer`` and ``constants``."""

    kernel: str  # As "module.function", within `kernels`.
    capability: tuple[int, int]
    pointers: tuple[torch.dtype | None, ...]  # None for an absent operand.
    layer: LayerConstants
    constants: tuple[Any, ...]
    warps: int = 4
    stages: int = 1
    max_registers: int | None = None


class Kernel:
    """A program that is ready to launch. This base class launches nothing, which serves to list a plan's programs."""

    # How many of its instances one processor runs side by side.
    resident = 4

    def bind(self, grid: int, *sizes: int) -> Launch:
        return lambda *tensors: None


class InterpretedKernel(Kernel):
    def __init__(self, program: Program) -> None:
        self._function, self._constants = _function(program), (program.layer, *program.constants)

    def bind(self, grid: int, *sizes: int) -> Launch:
        return lambda *tensors: self._function[(grid,)](*tensors, *sizes, *self._constants)


class CompiledKernel(Kernel):
    """A program loaded on the current device."""

    def __init__(self, program: Program, gpu: device.Properties) -> None:
        from triton.runtime import driver

        self.compiled = compile_program(program)
        self._run = self.compiled.run  # Reading this loads the binary and builds its launcher.
        # Keep the code loaded until the process ends, since a captured graph may still run it. Triton 3.8 would unload
        # it with this object, and print errors when that happens while Python shuts down.
        self.compiled.module = None
        self._stream = functools.partial(driver.active.get_current_stream, driver.active.get_current_device())
        self._placeholders = (None,) * (1 + len(program.constants))  # The launcher counts constants, and skips them.
        self.resident = resident_programs(gpu, program.warps, self.compiled.n_regs, self.compiled.metadata.shared)

    def bind(self, grid: int, *sizes: int) -> Launch:
        if grid > MAX_GRID:
            raise RuntimeError(f"the problem needs {grid} programs, and a launch holds {MAX_GRID}; split the batch")
        run, stream, fixed = self._run, self._stream, (*sizes, *self._placeholders)
        function, metadata = self.compiled.function, self.compiled.packed_metadata

        def launch(*tensors: Tensor | None) -> None:
            # Given a tensor and not an address, the launcher would ask the driver about it.
            pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
            run(grid, 1, 1, stream(), function, metadata, None, None, None, *pointers, *fixed)  # No profiler hooks.

        return launch


_loaded: dict[tuple[Program, torch.device], Kernel] = {}


def load(where: torch.device, program: Program) -> Kernel:
    """Return the program's kernel for a device, which must be the current one."""
    if device.interpreting():
        return InterpretedKernel(program)
    key = (program, where)
    return _loaded.get(key) or _loaded.setdefault(key, CompiledKernel(program, device.properties(where)))


def compile_program(program: Program) -> Any:
    """Return Triton's compiled kernel, from its disk cache if it is there."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = _function(program)
    names, values = function.arg_names, (program.layer, *program.constants)
    constants: dict[str, Any] = dict(zip(names[-len(values) :], values, strict=True))
    types = {name: "i64" if name == "batch" and program.layer.wide else "i32" for name in names}
    hints = {}
    for place, (name, dtype) in enumerate(zip(names, program.pointers, strict=False)):
        if dtype is None:
            constants[name] = None
            continue
        types[name] = POINTER_TYPES[dtype]
        if name not in UNALIGNED:
            hints[(place,)] = [["tt.divisibility", ALIGNMENT]]
    source = ASTSource(function, types | dict.fromkeys(constants, "constexpr"), constants, hints)
    options = {"num_warps": program.warps, "num_stages": program.stages, "maxnreg": program.max_registers}
    major, minor = program.capability
    return triton.compile(source, GPUTarget("cuda", 10 * major + minor, 32), options)


def resident_programs(gpu: device.Properties, warps: int, registers: int, shared_bytes: int) -> int:
    """Return how many programs fit on one processor, given the registers of a thread and a program's shared memory."""
    # Each quarter of a processor has 16,384 registers, handed out 8 a thread at a time. The driver keeps 1 KiB of
    # shared memory for each program.
    by_registers = 4 * (16384 // (32 * round_up(registers, 8))) // warps
    by_memory = (gpu.shared_bytes + 1024) // (round_up(shared_bytes, 128) + 1024)
    return min(by_registers, by_memory, gpu.threads // (32 * warps))


def _function(program: Program) -> Any:
    module, name = program.kernel.split(".")
    return getattr(importlib.import_module(f"sdc_fast.backends.triton.kernels.{module}"), name)
