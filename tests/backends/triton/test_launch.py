"""The path from a plan to the driver, through Triton's real compiler and launcher. It needs no GPU.

The null driver stays in a process for good, so `test_through_the_null_driver` runs the checks below in another one.
"""

import concurrent.futures
import os
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch

from sdc_fast.backends import triton as backend
from sdc_fast.backends.base import Pass
from sdc_fast.backends.triton import launch
from tests.backends.triton.null_driver import STREAM, null_driver
from tests.backends.triton.offline import GPUS, programs_of, run_pass
from tests.harness import Case, encoded, operands, problem_of, run

triton = pytest.importorskip("triton")
CASE = Case(channels=16, filters=16, dtype=torch.bfloat16, layout="channels_last", scale=True)


def check_that_launches_find_what_was_precompiled(driver):
    listed = {program for *_, programs in programs_of(CASE, 90) for program in programs}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(backend.precompile, pickle.loads(pickle.dumps(listed))))
    hits, problem, tensors = [], problem_of(CASE), operands(CASE)
    with triton.knobs.compilation.scope(), driver.recording() as started:
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        for which in Pass:
            for name in backend.variants(problem, which):
                run_pass(problem, tensors, encoded(tensors), which, name)
    assert {seen.program for seen in started} == listed
    assert hits == [True] * len(listed)


def check_that_the_driver_gets_what_the_plan_passed(driver):
    passed, bind = [], launch.CompiledKernel.bind

    def spying(kernel, grid, *sizes):
        def spy(*tensors):
            pointers = [tensor.data_ptr() for tensor in tensors if tensor is not None]
            passed.append((grid, kernel.compiled.metadata.shared, (*pointers, *sizes)))
            bind(kernel, grid, *sizes)(*tensors)

        return spy

    for case in (CASE, CASE.but(bias=False)):
        with mock.patch.object(launch.CompiledKernel, "bind", spying), driver.recording() as started:
            run("triton", case, operands(case))
        assert len(started) == 5
        for seen, (grid, shared_bytes, arguments) in zip(started, passed, strict=True):
            assert (seen.grid, seen.block) == ((grid, 1, 1), (32 * seen.program.warps, 1, 1))
            assert (seen.shared_bytes, seen.stream) == (shared_bytes, STREAM)
            assert seen.arguments == (*arguments, 0, 0)  # Triton adds two scratch buffers.
        passed.clear()


def check_that_a_grid_beyond_the_limit_is_an_error(driver):
    kernel = next(iter(launch._loaded.values()))
    with pytest.raises(RuntimeError, match="split the batch"):
        kernel.bind(2**31)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is here")
def test_through_the_null_driver(pytestconfig, tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.backends.triton.test_launch"]
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr


@pytest.mark.parametrize(
    ("architecture", "warps", "registers", "shared_bytes", "expected"),
    [
        (90, 4, 128, 0, 4),
        (90, 4, 129, 0, 3),
        (90, 4, 168, 0, 3),
        (90, 4, 169, 0, 2),
        (90, 8, 168, 0, 1),
        (90, 4, 64, 56 * 1024, 4),
        (90, 4, 64, 57 * 1024, 3),
        (86, 4, 32, 0, 12),
    ],
)
def test_how_many_programs_share_a_processor(architecture, warps, registers, shared_bytes, expected):
    assert launch.resident_programs(GPUS[architecture], warps, registers, shared_bytes) == expected


def test_the_compilers_are_named():
    assert triton.__version__ in backend.compilers()
    assert triton.knobs.nvidia.ptxas.version in backend.compilers()


if __name__ == "__main__":
    with null_driver() as null:
        check_that_launches_find_what_was_precompiled(null)
        check_that_the_driver_gets_what_the_plan_passed(null)
        check_that_a_grid_beyond_the_limit_is_an_error(null)
