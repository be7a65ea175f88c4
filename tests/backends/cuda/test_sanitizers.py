"""The kernels under AddressSanitizer and UndefinedBehaviorSanitizer, and under unfair schedules."""

import ctypes
import functools
import random
import re
import struct
import subprocess

import pytest
import torch

from sdc_fast.backends.cuda.program import files
from tests import harness
from tests.backends.cuda import fixture
from tests.backends.cuda.cases import SMALL, random_winograd_case

CPU = torch.device("cpu")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
# Wide guard zones catch an access that is a whole row out. Fibers keep their own stacks.
ENVIRONMENT = {"ASAN_OPTIONS": "redzone=2048:detect_leaks=0:detect_stack_use_after_return=0"}
FIRST_EVENT = 100000  # As in emulator.h.
QUICK = (
    "dense, channels-last, strided",
    "grouped, even and dilated",
    "depthwise 3x3, vectors of eight",
    "depthwise_nhwc, pairs",
    "naive, huge steps",
    "winograd, odd groups and no padding",
    "winograd, channels-last",
)


@functools.cache
def _support():
    return [fixture.build("-O2", "-r", fixture.HERE / name) for name in ("emulator.cpp", "sanitized.cpp")]


@functools.cache
def _executable(program):
    return fixture.build("-O0", *SANITIZERS, *_support(), text=fixture.host_text(program))


class Sanitized(fixture.Emulator):
    """Runs each launch in a process of its own. ``without`` is a kernel and a barrier of its to leave out."""

    def __init__(self, backwards=False, without=(None, 0)):
        super().__init__(backwards=backwards)
        self.without = without

    def run(self, launch, *tensors):
        given = [tensor for tensor in tensors if tensor is not None]
        sizes = (-1 if tensor is None else tensor.nbytes for tensor in tensors)
        line = self.without[1] if self.without[0] == launch.program.kernel else 0
        header = struct.pack(
            "17q", launch.blocks, launch.program.threads, self.backwards, line, *launch.numbers, *sizes
        )
        data = b"".join(ctypes.string_at(tensor.data_ptr(), tensor.nbytes) for tensor in given)
        done = subprocess.run(_executable(launch.program), input=header + data, capture_output=True, env=ENVIRONMENT)
        assert done.returncode == 0, done.stderr.decode()
        start = 0
        for tensor in given:
            ctypes.memmove(tensor.data_ptr(), done.stdout[start : start + tensor.nbytes], tensor.nbytes)
            start += tensor.nbytes


@pytest.mark.parametrize("name", QUICK)
def test_the_kernels_are_clean(name):
    with fixture.installed(Sanitized()):
        harness.check("cuda", SMALL[name], device=CPU)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SMALL)
def test_every_variant_is_clean(name):
    with fixture.installed(Sanitized()):
        harness.check_variants("cuda", SMALL[name], device=CPU)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1000, 1012))
def test_random_cases_are_clean(seed):
    with fixture.installed(Sanitized()):
        harness.check("cuda", harness.random_case(random.Random(seed), per="filter", dtype=torch.float32), device=CPU)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1000, 1012))
def test_random_winograd_cases_are_clean(seed):
    with fixture.installed(Sanitized()):
        harness.check("cuda", random_winograd_case(seed), "winograd", device=CPU)


def test_the_sanitizer_sees_a_tensor_that_is_too_short():
    class Short(Sanitized):
        def run(self, launch, source, *others):
            super().run(launch, source.as_strided((source.numel() - 1,), (1,)), *others)

    with fixture.installed(Short()), pytest.raises(AssertionError, match="heap-buffer-overflow"):
        harness.check("cuda", SMALL["depthwise_nhwc, pairs"].but(radius=1), device=CPU)


@pytest.mark.parametrize("name", SMALL)
def test_no_result_depends_on_the_order_of_threads_or_blocks(name):
    results = []
    for backwards in (False, True):
        with fixture.installed(fixture.Emulator(backwards=backwards)):
            results.append(harness.check("cuda", SMALL[name], device=CPU))
    assert all(map(torch.equal, *results))


def _barriers():
    for file, text in files().items():
        kernel = {"depthwise_nhwc.cuh": "depthwise_nhwc_convolve"}.get(file, file.removesuffix(".cu"))
        for line, code in enumerate(text.splitlines(), 1):
            if "__syncthreads()" in code:
                yield pytest.param(kernel, line, id=f"{file}:{line}")
    events = re.search(r"enum \{ (FIRST_HALF_WRITTEN) = 1, (.*) \};", files()["winograd.cuh"])
    for number, event in enumerate([events[1], *events[2].split(", ")], 1):
        for kernel in ("winograd_convolve", "winograd_weight_gradient"):
            yield pytest.param(kernel, FIRST_EVENT + number, id=f"{kernel}:{event}")


@pytest.mark.parametrize(("kernel", "barrier"), list(_barriers()))
def test_leaving_out_any_barrier_gives_a_wrong_result(kernel, barrier):
    """The two orders do expose a missing barrier: each one that is there is missed."""
    case = {
        "direct": SMALL["dense, channels-last, strided"],
        "winograd": SMALL["winograd, channels-last"],
        "depthwise": SMALL["depthwise_nhwc, pairs"],
        "finish": SMALL["depthwise_nhwc, pairs"].but(batch=16),  # Enough for several splits.
    }[kernel.partition("_")[0]]
    with pytest.raises(AssertionError, match=r"beside a largest magnitude|AddressSanitizer|runtime error"):
        for backwards in (False, True):
            with fixture.installed(Sanitized(backwards, without=(kernel, barrier))):
                harness.check("cuda", case, device=CPU)
