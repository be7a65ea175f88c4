"""Run by test_driver.py, with the fake driver as libcuda.so.1. Prints what it expects among what the driver saw."""

import ctypes
import functools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch
from cuda.bindings import driver as bindings

from sdc_fast import _compat
from sdc_fast.backends import cuda
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cuda import driver, plans
from tests import harness
from tests.backends.cuda import fixture


def say(**fields):
    print(json.dumps(fields), flush=True)


def main(library):
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    properties = SimpleNamespace(major=8, minor=6, multi_processor_count=28)
    streams = {0: 7, 1: 0}
    mock.patch.object(torch.cuda, "get_device_properties", return_value=properties).start()
    mock.patch.object(_compat, "raw_stream", streams.__getitem__).start()

    case = harness.Case(scale=True)
    problem, tensors = harness.problem_of(case), harness.operands(case)
    (x, w, _, bias, _, dy), (levels, rings) = tensors, harness.encoded(tensors)
    (launch,) = plans.launches(problem, Pass.FORWARD, "direct-wide", 28)

    with fixture.installed(driver.Device(1)):
        say(compilers=cuda.compilers())
        forward = functools.partial(cuda.plan_forward(problem, "direct-wide"), x, w, bias, levels, rings)
        backward = cuda.plan_backward(problem, ("direct-wide", "direct-wide"), (True, True, False))
        cuda.plan_forward(problem, "direct-wide")
        y = forward()
        pointers = [tensor.data_ptr() for tensor in (x, w, levels, rings.values, bias, y)]
        say(blocks=launch.blocks, threads=launch.program.threads, expected=[*pointers, *launch.numbers])
        streams[1] = 2**40 + 16
        with ThreadPoolExecutor(1) as pool:
            pool.submit(backward, dy, x, w, levels, rings).result()
        streams[1] = 13
        try:
            forward()
        except RuntimeError as error:
            say(error=str(error))
        streams[1] = 0
        forward()
        for context in (100, 101):  # Another device's, and then its own.
            bindings.cuCtxPushCurrent(bindings.CUcontext(context))
            forward()
            bindings.cuCtxPopCurrent()


if __name__ == "__main__":
    main(sys.argv[1])
