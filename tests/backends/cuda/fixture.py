"""Run the CUDA kernels here: on a GPU if there is one, and otherwise on the CPU, from the same source.

Only the card is replaced. Plans, grids, arguments and allocations are the product's own.
"""

import contextlib
import ctypes
import dataclasses
import functools
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch

from sdc_fast._core import memo
from sdc_fast.backends import cuda
from sdc_fast.backends.cuda import plans
from sdc_fast.backends.cuda.program import files

HERE = Path(__file__).parent
# CUDA C++ lets a vector of one type alias elements of another.
COMPILER = ("g++", "-std=c++17", "-pipe", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-fcf-protection=none")
# The emulator's state is global.
_one_at_a_time = threading.RLock()


class State(ctypes.Structure):
    _fields_ = (
        ("products", ctypes.c_longlong * 4),
        ("loaded_bytes", ctypes.c_longlong),
        ("backwards", ctypes.c_int),
        ("skipped_barrier", ctypes.c_int),
        ("skipped_blocks", ctypes.c_uint),
    )


@dataclasses.dataclass
class Record:
    """What one launch did."""

    launch: plans.Launch
    scheduler_products: list[int]
    loaded_bytes: int

    @property
    def products(self):
        return sum(self.scheduler_products)


def simulated():
    return not torch.cuda.is_available()


@contextlib.contextmanager
def fixture():
    if simulated():
        with installed(Emulator()):
            yield torch.device("cpu")
    else:
        yield torch.device("cuda", torch.cuda.current_device())


@contextlib.contextmanager
def installed(card):
    """Have the backend run CPU tensors on ``card``."""

    def forget():
        memo.forget()

    real = cuda._device
    forget()
    try:
        with mock.patch.object(cuda, "_device", lambda device: card if device.type == "cpu" else real(device)):
            yield card
    finally:
        forget()


class Emulator:
    """Stands for `driver.Device`, and keeps a `Record` of each launch."""

    def __init__(self, multiprocessors=2, backwards=False):
        self.multiprocessors, self.backwards = multiprocessors, backwards
        self.architecture = 80
        self.records = []

    def kernel(self, launch):
        return functools.partial(self.run, launch)

    def run(self, launch, *tensors, skipped_blocks=0):
        pointers = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
        arguments = (ctypes.c_uint64 * (len(tensors) + len(launch.numbers)))(*pointers, *launch.numbers)
        with _one_at_a_time:
            state = State.in_dll(_runtime(), "emulated")
            state.__init__(backwards=self.backwards, skipped_blocks=skipped_blocks, products=(0,) * 4, loaded_bytes=0)
            _library(launch.program).launch(arguments, launch.blocks, launch.program.threads)
            self.records.append(Record(launch, list(state.products), state.loaded_bytes))


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory(prefix="sdc_fast_emulator_")
    for name, text in files().items():
        Path(folder.name, name).write_text(text)
    return folder


def build(*arguments, text=None):
    """Run the compiler on ``arguments``, and on ``text`` if given, and return the path of what it made."""
    output = Path(tempfile.mkdtemp(dir=_folder().name), "built.so")
    source = () if text is None else ("-x", "c++", "-", "-x", "none")
    command = [*COMPILER, f"-I{HERE}", f"-I{_folder().name}", *source, *map(str, arguments), "-o", str(output)]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return output


def host_text(program):
    return f'#include "emulator.h"\n{program.text}EXPORT_KERNEL({program.kernel})\n'


@functools.cache
def _runtime():
    return ctypes.CDLL(str(build("-O2", "-shared", HERE / "emulator.cpp")), ctypes.RTLD_GLOBAL)


@functools.cache
def _library(program):
    return ctypes.CDLL(
        str(build("-O0", "-shared", "-nostdlib", "-lgcc", "-fvisibility=hidden", text=host_text(program)))
    )
