"""Other builds of the kernels, put behind the product's own launcher."""

import contextlib
import ctypes
import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from sdc_fast._core import memo
from sdc_fast.backends.cpu import launch

HERE = Path(__file__).parent
_DATA_PTR = torch.Tensor.data_ptr
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DSDC_EXACT_SCRATCH"]
COUNT = ["-fsanitize-coverage=trace-pc", "-DCOUNT_BLOCKS"]
# Each is a compiler with its flags, and what runs the result.
BUILDS = {
    "sanitized": (["g++", "-O0", "-DSDC_LANES=8", *SANITIZE, *COUNT], []),
    "sanitized-avx2": (["g++", "-Og", *AVX2, *SANITIZE], []),
    "sanitized-16-lanes": (["g++", "-Og", "-DSDC_LANES=16", *SANITIZE], []),
    "clang": (["clang++", "-O2", *AVX2], []),
    "arm": (["aarch64-linux-gnu-g++", "-O2", "-static"], ["qemu-aarch64"]),
}


def build(name, folder):
    """Compile a build, and return the command that runs it."""
    compiler, emulator = BUILDS[name]
    for program in (compiler[0], *emulator):
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not installed")
    program = folder / name
    sources = ["-I", HERE.parents[2] / "csrc" / "cpu", HERE / "runner.cpp"]
    subprocess.run([*compiler, "-std=c++17", "-ffp-contract=fast", "-w", *sources, "-o", program], check=True)
    return [*emulator, program]


def _fields(argument):
    """Read an argument as csrc/cpu/module.h does: strides are filled up to those of a volume."""
    if not isinstance(argument, tuple):
        return (argument,)
    return (*argument[:2], *[0] * (5 - len(argument)), *argument[2:])


class _Program:
    """Stands in for the extension. Sends each call to the program, with exactly the bytes that its tensors span."""

    def __init__(self, command):
        self.command, self.steps, self.extents = command, [], {}

    def address(self, tensor):
        address = _DATA_PTR(tensor)
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.extents[address] = (last + 1) * tensor.element_size()
        return address

    def plan(self, algorithm, *layer):
        return algorithm, layer

    def forward(self, plan, *arguments):
        return self._run("forward", *plan, arguments)

    def backward(self, plan, *arguments):
        return self._run("backward", *plan, arguments)

    def _run(self, direction, algorithm, layer, arguments):
        fields = [field for item in arguments for field in _fields(item)]
        buffers = [(index, field, self.extents[field]) for index, field in enumerate(fields) if field in self.extents]
        message = struct.pack(f"{len(layer) + len(fields) + 1}q", *layer, *fields, len(buffers))
        for index, address, size in buffers:
            message += struct.pack("2q", index, size) + ctypes.string_at(address, size)
        done = subprocess.run([*self.command, algorithm, direction], input=message, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        reply = done.stdout
        for _, address, size in buffers:
            ctypes.memmove(address, reply, size)
            reply = reply[size:]
        steps, overflowed = struct.unpack("2q", reply)
        self.steps.append(steps)
        self.extents.clear()
        return bool(overflowed)


@contextlib.contextmanager
def replacing(extension, **others):
    """Plan on another extension for a while."""
    memo.forget()
    try:
        with mock.patch.multiple(launch, extension=lambda: extension, **others):
            yield
    finally:
        memo.forget()


@contextlib.contextmanager
def running(command):
    """Run every call in the program. Yields each call's step count."""
    program = _Program(command)
    with replacing(program), mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: program.address(tensor)):
        yield program.steps
