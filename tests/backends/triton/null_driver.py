"""Send CPU tensors through Triton's real compiler and launcher, to a CUDA driver that runs nothing.

    with null_driver() as driver:
        layer = sdc_fast.SDConv2d(16, 16, 3, backend="triton")
        layer(x).sum().backward()  # All of the host's work. The results are uninitialised memory.
        print(driver.launches)

A process can hold one libcuda, and cannot let it go. So enter this only in a process of its own, on a machine
without a GPU.
"""

import contextlib
import ctypes
import os
import pathlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch

from sdc_fast._core import memo
from sdc_fast.backends.triton import device, launch
from tests.backends.triton.offline import GPUS

STREAM = 0x5EED


class Config(ctypes.Structure):
    """The start of the driver's CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


class Started(NamedTuple):
    """One launch, as the driver saw it."""

    program: launch.Program
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    arguments: tuple


class NullDriver:
    def __init__(self, library):
        self._library = library

    @property
    def launches(self):
        return ctypes.c_long.in_dll(self._library, "launches").value

    @contextlib.contextmanager
    def recording(self):
        """Yield a list that gains a `Started` for each launch. This slows launches down."""
        started = []

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
        def note(config, function, parameters):
            loaded = ((program, kernel.compiled) for (program, _), kernel in launch._loaded.items())
            program, compiled = next(pair for pair in loaded if pair[1].function == function)
            # As a real driver does, take the parameters' sizes from the compiled code.
            widths = re.findall(rf"\.param \.\w(\d+) .*{compiled.name}_param_\d+", compiled.asm["ptx"])
            values = (ctypes.string_at(parameters[place], int(bits) // 8) for place, bits in enumerate(widths))
            arguments, seen = tuple(int.from_bytes(value, "little") for value in values), config.contents
            started.append(
                Started(program, tuple(seen.grid), tuple(seen.block), seen.shared_bytes, seen.stream, arguments)
            )

        hook = ctypes.c_void_p.in_dll(self._library, "on_launch")
        hook.value = ctypes.cast(note, ctypes.c_void_p).value
        try:
            yield started
        finally:
            hook.value = None


@contextlib.contextmanager
def null_driver(architecture=90):
    """Let ``backend="triton"`` take CPU tensors as if they were on that GPU, and yield a `NullDriver`."""
    import triton
    from triton.backends.nvidia import driver as nvidia

    gpu = GPUS[architecture]
    torch.cuda.is_available()  # torch looks for a driver once, and must not find this one.
    with tempfile.TemporaryDirectory() as folder, triton.knobs.nvidia.scope():
        path, source = os.path.join(folder, "libcuda.so.1"), pathlib.Path(__file__).with_suffix(".c")
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", path], check=True)
        library = ctypes.CDLL(path)
        ctypes.c_int.in_dll(library, "shared_bytes").value = gpu.shared_bytes
        triton.knobs.nvidia.libcuda_path = folder
        driver = nvidia.CudaDriver()
        # Triton asks torch for these three.
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda _: STREAM
        driver.get_device_capability = lambda _: gpu.capability
        triton.runtime.driver.set_active(driver)
        memo.forget()
        with mock.patch.multiple(device, properties=lambda _: gpu, refusal=lambda *_: None):
            try:
                yield NullDriver(library)
            finally:
                memo.forget()
