"""What a run was measured on: hardware, versions, commit, and the peaks that the hardware reaches."""

import ctypes
import importlib.metadata
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytest_benchmark.plugin import get_cpu_info

from benchmarks.run.timing import Step, keep_pages, time_once

ROOT = Path(__file__).parents[2]
# Far beyond any last-level cache.
COPY_BYTES = 2**28
PEAK_STEPS = 20_000_000  # Some 40 ms of multiply-adds.


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_is_lost() -> bool:
    """Say whether an error, such as an illegal access or a broken capture, has ruined the GPU for this process."""
    if not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
        torch.rand(1, device="cuda").item()
    except RuntimeError:
        return True
    return False


def lacks(device: torch.device, mode: str, precision: str) -> str | None:
    """Say why the device cannot run a mode or a precision, or return None if it can."""
    if device.type == "cpu":
        if mode == "graph":
            return "CUDA graphs need a GPU"
        return "TF32 needs a GPU" if precision == "tf32" else None
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0) and (precision == "tf32" or precision.endswith("bfloat16")):
        return f"{precision} needs compute capability 8.0"
    if capability < (7, 0) and mode == "compiled":
        return "torch.compile needs compute capability 7.0"
    return None


@contextmanager
def configured(precision: str, threads: int | None = None) -> Iterator[None]:
    """Set the flags that both sides run under."""
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    flags = cudnn.benchmark, cudnn.conv.fp32_precision == "tf32", matmul.fp32_precision == "tf32"
    all_threads = torch.get_num_threads()
    # Setting `allow_tf32` sets `fp32_precision` too. The other way round, whatever reads `allow_tf32` would raise.
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = True, precision == "tf32", precision == "tf32"
    torch.set_num_threads(threads or all_threads)
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = flags
        torch.set_num_threads(all_threads)


def hardware(device: torch.device) -> dict[str, Any]:
    found = {
        "device": device.type,
        "cpu": get_cpu_info().get("brand_raw", platform.machine()),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "onednn_limit": os.environ.get("ONEDNN_MAX_CPU_ISA"),
        "threads": torch.get_num_threads(),
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        found |= {"gpu": card.name, "capability": f"{card.major}.{card.minor}", "gpu_bytes": card.total_memory}
    return found


def software(device: torch.device) -> dict[str, Any]:
    names = ("torch", "triton", "torchvision", "timm", "onnxruntime")
    versions = {name: found.version for name in names for found in importlib.metadata.distributions(name=name)}
    versions |= {"python": platform.python_version(), "system": platform.system()}
    if device.type == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return versions


def commit() -> str:
    """Name the checkout's commit, with ``+changes`` if the code differs from it."""
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        return "unknown"

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    changed = git("status", "--porcelain", "--", "sdc_fast", "csrc", "benchmarks/*.py")
    return (git("rev-parse", "--short=12", "HEAD") or "unknown") + ("+changes" if changed else "")


def peaks(device: torch.device) -> dict[str, Any]:
    """Measure bytes a second, and operations a second in each precision for which there is a sound way."""
    keep_pages()
    source = torch.ones(COPY_BYTES // 4, device=device)
    target = torch.empty_like(source)
    bandwidth = 2 * COPY_BYTES / _fastest(lambda: target.copy_(source))
    if device.type == "cpu":
        return {"bytes": bandwidth, "flops": {"float32": _cpu_flops()} if shutil.which("c++") else {}}
    usable = [name for name in ("float32", "tf32", "bfloat16", "float16") if not lacks(device, "eager", name)]
    return {"bytes": bandwidth, "flops": {name: _gpu_flops(device, name) for name in usable}}


def _fastest(step: Step) -> float:
    return min(time_once(step) for _ in range(6))


def _cpu_flops() -> float:
    """Run bare multiply-adds on every thread: `torch.mm` can be far below a processor's peak."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peak.so")
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        flags = ["-O3", native, "-ffp-contract=fast", "-std=c++17", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, ROOT / "csrc/peak/peak.cpp", "-o", library], check=True)
        kernel = ctypes.CDLL(str(library)).multiply_adds
    kernel.restype = ctypes.c_double

    def work(_: int) -> float:
        return kernel(ctypes.c_long(PEAK_STEPS), ctypes.c_float(0.5), ctypes.byref(ctypes.c_float()))

    threads = range(torch.get_num_threads())
    with ThreadPoolExecutor(len(threads)) as pool:
        return sum(pool.map(work, threads)) / _fastest(lambda: list(pool.map(work, threads)))


def _gpu_flops(device: torch.device, precision: str, size: int = 4096) -> float:
    matrix = torch.randn(size, size, device=device, dtype=getattr(torch, precision.replace("tf32", "float32")))
    with configured(precision):
        return 2 * size**3 / _fastest(lambda: matrix @ matrix)
