"""Other builds of the kernels, put behind the product's own launcher."""

import contextlib
import ctypes
import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from sdc_fast.backends.cpu import launch

HERE = Path(__file__).parent
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DSDC_EXACT_SCRATCH"]
COUNT = ["-fsanitize-coverage=trace-pc", "-DCOUNT_BLOCKS"]
# Each is a compiler with its flags, and what runs the result.
BUILDS = {
    "sanitized": (["g++", "-Og", "-DSDC_LANES=8", *SANITIZE, *COUNT], []),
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


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


@contextlib.contextmanager
def running(command):
    """Send each call to the program, with exactly the bytes that its tensors span. Yields each call's step count."""
    steps, extents = [], {}
    real_run = launch.run

    def run(problem, algorithm, *tensors):
        extents.clear()
        extents.update({t.data_ptr(): _extent(t) for t in tensors if t is not None})
        real_run(problem, algorithm, *tensors)

    def call(*fields):
        buffers = [(index, field, extents[field]) for index, field in enumerate(fields) if field in extents]
        message = struct.pack(f"{len(fields) + 1}q", *fields, len(buffers))
        for index, address, size in buffers:
            message += struct.pack("2q", index, size) + ctypes.string_at(address, size)
        done = subprocess.run(command, input=message, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        reply = done.stdout
        for _, address, size in buffers:
            ctypes.memmove(address, reply, size)
            reply = reply[size:]
        steps.append(struct.unpack("q", reply)[0])

    with mock.patch.multiple(launch, run=run, entry_point=lambda: call):
        yield steps
