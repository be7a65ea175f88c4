"""Where the kernels can run, and what tile choice needs to know of that place."""

import functools
import os
import shutil
from typing import NamedTuple

import torch

# Triton's interpreter keeps bfloat16 as integers, and does arithmetic on them without a warning.
INTERPRETER_DTYPES: tuple[torch.dtype, ...] = (torch.float16, torch.float32, torch.float64)


class Properties(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # The most that one program can have.
    threads: int = 2048  # The most that one processor holds.


@functools.cache
def properties(device: torch.device) -> Properties:
    if device.type == "cpu":  # The interpreter runs one program at a time, in tiles that fit every card.
        return Properties((8, 6), 1, 99 * 1024)
    found = torch.cuda.get_device_properties(device)
    shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Properties(
        (found.major, found.minor), found.multi_processor_count, shared_bytes, found.max_threads_per_multi_processor
    )


def interpreting() -> bool:
    """Say whether kernels run in Triton's interpreter, which Triton decides for its own functions at import."""
    import triton

    return triton.knobs.runtime.interpret and not isinstance(triton.language.sum, triton.JITFunction)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type not in ("cuda", "cpu") or (device.type == "cuda" and torch.version.hip):
        return f"it needs an NVIDIA GPU, and the tensors are on {'ROCm' if device.type == 'cuda' else device}"
    if device.type == "cuda" and (capability := properties(device).capability) < (8, 0):
        return "it needs compute capability 8.0 or more, and this card has {}.{}; backend='cuda' takes it".format(
            *capability
        )
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if interpreting():
        return None if dtype in INTERPRETER_DTYPES else f"Triton's interpreter computes wrongly in {dtype}"
    if device.type == "cpu":
        return "the tensors are on the CPU; to interpret the kernels there, set TRITON_INTERPRET=1 before Python starts"
    compilers = (os.environ["CC"],) if "CC" in os.environ else ("gcc", "clang")
    if not any(map(shutil.which, compilers)):
        return (
            f"Triton needs a C compiler at run time, and {' or '.join(compilers)} was not found; install one or set CC"
        )
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It builds a module here, which takes Python's headers and the driver's library.
        return f"Triton cannot set up its driver ({type(error).__name__}: {error})"
    return None
