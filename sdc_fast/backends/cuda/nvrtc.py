"""Compile a program to machine code with NVRTC, which needs neither a driver nor a CUDA toolkit."""

import functools
from typing import Any

from cuda.bindings import nvrtc

from sdc_fast._dispatch import cache
from sdc_fast.backends.cuda.program import Program, files

# The second option spares every function and lambda its __device__.
OPTIONS = ("--std=c++17", "--device-as-default-execution-space")


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def architectures() -> list[int]:
    """Return the compute capabilities that this NVRTC builds for, such as 61 for 6.1."""
    return _checked(nvrtc.nvrtcGetSupportedArchs())[0]


def cubin(program: Program, architecture: int) -> bytes:
    """Return the program's machine code, from the disk if some process has compiled it before."""
    key = repr(("cubin", version(), architecture, OPTIONS, program.text, files()))
    code = cache.read(key)
    if code is None:
        code = build(program, architecture)[0]
        cache.write(key, code)
    return code


def build(program: Program, architecture: int, *more_options: str) -> tuple[bytes, str]:
    """Compile the program, and return its machine code and the compiler's log."""
    names, texts = [name.encode() for name in files()], [text.encode() for text in files().values()]
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture=sm_{architecture}", *more_options)]
    (handle,) = _checked(nvrtc.nvrtcCreateProgram(program.text.encode(), b"program.cu", len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = _read(handle, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise RuntimeError(
                f"NVRTC could not compile {program.kernel} for sm_{architecture} ({status.name}):\n{log}"
            )
        return _read(handle, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _read(handle: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(_checked(get_size(handle))[0])
    _checked(get_bytes(handle, buffer))
    return bytes(buffer)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise RuntimeError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
