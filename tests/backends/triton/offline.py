"""Compile for a card that is not here, through the product's own launchers, with a stub in the driver's place."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile
import types
from unittest import mock

import pytest
import torch

from sdc_fast._core.problem import Settings, describe
from sdc_fast.backends import triton as backend
from sdc_fast.backends.base import Pass
from sdc_fast.backends.triton import device
from sdc_fast.rings import scale_dtype
from tests.backends.triton.rig import forget_plans
from tests.harness import Operands, pair, precision

CARDS = {
    80: device.Card((8, 0), 108, 163 * 1024),
    86: device.Card((8, 6), 82, 99 * 1024),
    89: device.Card((8, 9), 128, 99 * 1024),
    90: device.Card((9, 0), 132, 227 * 1024),
}
STREAM = 0x5EED


@dataclasses.dataclass
class Started:
    """One launch, as the driver saw it."""

    name: str
    grid: tuple
    stream: int
    arguments: tuple
    shared: int
    binary: bytes

    def _dump(self, flag):
        from triton import knobs

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.binary)
            file.flush()
            return subprocess.check_output(
                [knobs.nvidia.cuobjdump.path, flag, file.name], text=True, stderr=subprocess.DEVNULL
            )

    def resources(self):
        """Return REG, STACK and so on."""
        return {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", self._dump("-res-usage"))}

    def spills(self):
        # LLVM sometimes reserves a few bytes of stack that no instruction uses.
        return self.resources()["STACK"] > 0 and re.search(r"\b(STL|LDL)\b", self.sass()) is not None

    def sass(self):
        return self._dump("-sass")


@contextlib.contextmanager
def stub_driver(architecture):
    """Let meta tensors stand for a card's, and yield a list that gains a `Started` for each launch."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    card, started = CARDS[architecture], []

    def launcher(source, metadata):
        def start(x, y, z, stream, function, packed, described, on_enter, on_exit, *arguments):
            assert len(arguments) == len(source.signature)
            started.append(Started(metadata.name, (x, y, z), stream, arguments, metadata.shared, function))

        return start

    driver = types.SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",  # Triton keeps compiled kernels by device.
        get_current_stream=lambda _: STREAM,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        launcher_cls=launcher,
        utils=types.SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": card.shared_bytes},
            load_binary=lambda name, binary, shared, _: (None, binary, 0, 0, 1024),
        ),
    )
    forget_plans()
    try:
        with (
            mock.patch.object(triton.runtime.driver, "_active", driver),
            mock.patch.object(device, "card", lambda _: card),
        ):
            yield started
    finally:
        forget_plans()


def run_pass(problem, tensors, which, variant):
    x, w, radius, bias, scale, dy = tensors
    if which == Pass.FORWARD:
        backend.forward(problem, x, w, radius, bias, scale, variant)
    elif which == Pass.INPUT_GRADIENT:
        backend.backward(problem, dy, x, w, radius, scale, (True, False, False), (variant, None))
    else:
        backend.backward(problem, dy, x, w, radius, scale, (False, True, bias is not None), (None, variant))


def compile_variants(case, architecture):
    """Run each variant of each pass, and list the pass, the variant's name and its launches."""
    problem, tensors = on_meta(case)
    found = []
    with stub_driver(architecture) as started, precision(case.tf32):
        for which in Pass:
            for name in backend.variants(problem, which):
                run_pass(problem, tensors, which, name)
                found.append((which, name, started.copy()))
                started.clear()
    return found


def on_meta(case):
    """Return the case's problem and operands, of any size, without memory."""
    weight_shape = (case.filters, case.channels // case.groups, *pair(case.kernel))
    settings = Settings(pair(case.stride), pair(case.padding), pair(case.dilation), case.groups)
    shapes = ((case.batch, case.channels, *pair(case.size)), weight_shape, case.radius_shape)
    problem = describe(*shapes, settings, case.layout == "channels_last", case.dtype, torch.device("meta"))
    x, w, dy = map(problem.empty, (problem.input_shape, weight_shape, problem.output_shape))
    radius = x.new_empty(case.radius_shape, dtype=torch.int64)
    scale = x.new_empty(problem.outer_ring + 1, dtype=scale_dtype(case.dtype)) if case.scale else None
    return problem, Operands(x, w, radius, x.new_empty(case.filters) if case.bias else None, scale, dy)
