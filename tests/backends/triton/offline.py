"""Compile for a GPU that is not here, and read the machine code."""

import contextlib
import functools
import re
import subprocess
import tempfile
from unittest import mock

import pytest
import torch

from sdc_fast._core.problem import describe
from sdc_fast.backends import triton as backend
from sdc_fast.backends.base import Pass
from sdc_fast.backends.triton import device, launch
from tests.harness import pair

GPUS = {
    80: device.Properties((8, 0), 108, 163 * 1024, 2048),
    86: device.Properties((8, 6), 82, 99 * 1024, 1536),
    89: device.Properties((8, 9), 128, 99 * 1024, 1536),
    90: device.Properties((9, 0), 132, 227 * 1024, 2048),
}


class Binary:
    """A compiled program."""

    def __init__(self, program):
        pytest.importorskip("triton")
        self.program, self.compiled = program, launch.compile_program(program)
        self.name, self.shared_bytes = self.compiled.name, self.compiled.metadata.shared

    def _dump(self, flag):
        from triton import knobs

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.compiled.asm["cubin"])
            file.flush()
            return subprocess.check_output(
                [knobs.nvidia.cuobjdump.path, flag, file.name], text=True, stderr=subprocess.DEVNULL
            )

    @functools.cached_property
    def resources(self):
        """REG, STACK and so on."""
        return {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", self._dump("-res-usage"))}

    @functools.cached_property
    def sass(self):
        return self._dump("-sass")

    @property
    def resident(self):
        """How many of the program fit on one processor of the GPU that it was compiled for."""
        major, minor = self.program.capability
        gpu = GPUS[10 * major + minor]
        return launch.resident_programs(gpu, self.program.warps, self.resources["REG"], self.shared_bytes)

    @property
    def spills(self):
        # LLVM sometimes reserves a few bytes of stack that no instruction uses.
        return self.resources["STACK"] > 0 and re.search(r"\b(STL|LDL)\b", self.sass) is not None


@contextlib.contextmanager
def planning_for(gpu):
    """Choose tiles as on a GPU with these properties."""
    with mock.patch.object(device, "properties", lambda _: gpu):
        yield gpu


def with_processors(where, count):
    """Plan as if the GPU had this many processors. The interpreter then stands for an H100."""
    gpu = GPUS[90] if where.type == "cpu" else device.properties(where)
    return planning_for(gpu._replace(processors=count))


def on_meta(case):
    """Describe a case of any size, without making its operands."""
    shapes = (
        (case.batch, case.channels, *pair(case.size)),
        (case.filters, case.channels // case.groups, *pair(case.kernel)),
    )
    steps = map(pair, (case.stride, case.padding, case.dilation))
    channels_last = case.layout == "channels_last"
    problem = describe(*shapes, case.per, *steps, case.groups, channels_last, case.dtype, torch.device("meta"))
    return problem._replace(bias=case.bias, tf32=case.tf32)


def programs_of(case, architecture):
    """List the pass, the name and the programs of each variant."""
    problem = on_meta(case)
    with planning_for(GPUS[architecture]):
        offered = [(which, name) for which in Pass for name in backend.variants(problem, which)]
        return [(which, name, backend.programs(problem, which, name)) for which, name in offered]


def run_pass(problem, tensors, radii, which, variant):
    x, w, _, bias, _, dy = tensors
    if which == Pass.FORWARD:
        return backend.plan_forward(problem, variant)(x, w, bias, *radii)
    needs = (which == Pass.INPUT_GRADIENT, which == Pass.WEIGHT_GRADIENT, which == Pass.WEIGHT_GRADIENT)
    return backend.plan_backward(problem, (variant, variant), needs)(dy, x, w, *radii)
