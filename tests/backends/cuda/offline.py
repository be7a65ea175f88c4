"""Compile for cards that are not here, and read what came out."""

import ctypes
import functools
import importlib.metadata
import re
import struct
from typing import NamedTuple

import pytest

from sdc_fast.backends.cuda.program import files

nvrtc = pytest.importorskip("sdc_fast.backends.cuda.nvrtc", reason="needs cuda-bindings")

PASCAL = 61
VERBOSE = "--ptxas-options=-v"
# From 12.9 on, NVRTC keeps its builds in the driver's cache, and one that it finds there comes with no log.
UNCACHED = "--no-cache"


class Built(NamedTuple):
    code: bytes
    log: str

    def figure(self, pattern):
        return int(re.search(pattern, self.log)[1])

    @property
    def registers(self):
        return self.figure(r"Used (\d+) registers")

    @property
    def shared_bytes(self):
        return self.figure(r"(\d+) bytes smem") if "bytes smem" in self.log else 0

    @property
    def local_bytes(self):
        """Spills, and arrays that did not stay in registers."""
        return self.figure(r"(\d+) bytes stack frame") + self.figure(r"(\d+) bytes spill stores")


@functools.cache
def build(program, architecture):
    """Use the product's own NVRTC if it knows the card, and otherwise version 12 from its wheel."""
    if architecture in nvrtc.architectures():
        return Built(*nvrtc.build(program, architecture, VERBOSE, *[UNCACHED] * (nvrtc.version() >= (12, 9))))
    library, handle = _nvrtc_12(), ctypes.c_void_p()

    def strings(values):
        return (ctypes.c_char_p * len(values))(*(value.encode() for value in values))

    def read(what):
        size = ctypes.c_size_t()
        assert getattr(library, f"nvrtcGet{what}Size")(handle, ctypes.byref(size)) == 0
        buffer = ctypes.create_string_buffer(size.value)
        assert getattr(library, f"nvrtcGet{what}")(handle, buffer) == 0
        return buffer.raw

    headers = (len(files()), strings(files().values()), strings(files()))
    assert library.nvrtcCreateProgram(ctypes.byref(handle), program.text.encode(), b"program.cu", *headers) == 0
    version = ctypes.c_int(), ctypes.c_int()
    assert library.nvrtcVersion(*map(ctypes.byref, version)) == 0
    uncached = [UNCACHED] * (tuple(part.value for part in version) >= (12, 9))
    options = strings((*nvrtc.OPTIONS, f"--gpu-architecture=sm_{architecture}", VERBOSE, *uncached))
    status = library.nvrtcCompileProgram(handle, len(options), options)
    log = read("ProgramLog").decode()
    assert status == 0, log
    built = Built(read("CUBIN"), log)
    library.nvrtcDestroyProgram(ctypes.byref(handle))
    return built


@functools.cache
def _nvrtc_12():
    """cuda-bindings loads one NVRTC a process, and version 13 no longer builds for Pascal."""
    try:
        paths = [path.locate() for path in importlib.metadata.files("nvidia-cuda-nvrtc-cu12")]
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc-cu12")
    ctypes.CDLL(next(str(path) for path in paths if path.name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(next(str(path) for path in paths if path.name == "libnvrtc.so.12"))


def pascal_loops(code, kernel):
    """Return (multiply-adds, instructions) for each loop of a Pascal kernel.

    No wheel has a disassembler for Pascal, but its instructions are plain to count: each is 64 bits, every fourth word
    is a scheduling hint, and a branch holds its distance in bits 20 to 43.
    """
    words = [word for (word,) in struct.iter_unpack("<Q", _section(code, f".text.{kernel}"))]
    loops = []
    for end, word in enumerate(words):
        distance = (word >> 20 & 0xFFFFFF ^ 0x800000) - 0x800000
        if end % 4 and word >> 52 == 0xE24 and distance < -8:
            body = [words[at] for at in range(end + 1 + distance // 8, end + 1) if at % 4]
            loops.append((sum(instruction >> 55 == 0x598 >> 3 for instruction in body), len(body)))
    return loops


def _section(elf, name):
    table, _, _, _, _, entry_bytes, count, names = struct.unpack_from("<QIHHHHHH", elf, 0x28)
    headers = [struct.unpack_from("<IIQQQQ", elf, table + i * entry_bytes) for i in range(count)]
    wanted = name.encode() + b"\0"
    *_, start, size = next(header for header in headers if elf.startswith(wanted, headers[names][4] + header[0]))
    return elf[start : start + size]
