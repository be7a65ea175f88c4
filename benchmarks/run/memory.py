"""The memory that a step needs beyond what was in use before it."""

import ctypes
import platform
import threading

import torch

from benchmarks.run.timing import Step

# A buffer large enough to matter takes longer than this to fill.
SAMPLE_SECONDS = 1e-4


class _Mallinfo2(ctypes.Structure):
    _fields_ = (
        ("_", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("__", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("___", ctypes.c_size_t * 2),
    )


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """Run the step once. On a CPU this needs glibc 2.33 on x86-64, where torch uses `malloc`; elsewhere it is None."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if platform.machine() != "x86_64" or not hasattr(ctypes.CDLL(None), "mallinfo2"):
        return None
    # Watch `malloc` itself: torch's profiler would miss the scratch memory of native kernels.
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo2

    def read() -> int:
        info = mallinfo()
        return info.in_use + info.mapped

    peak = before = read()

    def watch() -> None:
        nonlocal peak
        while not done.wait(SAMPLE_SECONDS):
            peak = max(peak, read())

    done, watcher = threading.Event(), threading.Thread(target=watch)
    watcher.start()
    try:
        results = step()
    finally:
        done.set()
        watcher.join()
    peak = max(peak, read())
    del results
    return peak - before
