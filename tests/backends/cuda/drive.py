"""Run by test_driver.py, with the fake driver as libcuda.so.1. Prints what it expects among what the driver saw."""

import ctypes
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch

from sdc_fast.backends import cuda
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cuda import driver, plans
from tests import harness
from tests.backends.cuda import rig


def say(**fields):
    print(json.dumps(fields), flush=True)


def main(library):
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    properties = SimpleNamespace(major=8, minor=6, multi_processor_count=28)
    streams = {0: 7, 1: 0}
    mock.patch.object(torch.cuda, "get_device_properties", return_value=properties).start()
    mock.patch.object(torch._C, "_cuda_getCurrentRawStream", streams.__getitem__, create=True).start()

    case = harness.Case(scale=True)
    problem, (x, w, radius, bias, scale, dy) = harness.problem_of(case), harness.operands(case)
    (launch,) = plans.launches(problem, Pass.FORWARD, None, 28)

    def forward():
        return cuda.forward(problem, x, w, radius, bias, scale)

    with rig.installed(driver.Card(1)):
        y = forward()
        pointers = [tensor.data_ptr() for tensor in (x, w, radius, scale, bias, y)]
        say(blocks=launch.blocks, threads=launch.program.threads, expected=[*pointers, 2, launch.splits])
        streams[1] = 2**40 + 16
        with ThreadPoolExecutor(1) as pool:
            pool.submit(cuda.backward, problem, dy, x, w, radius, scale, (True, True, False)).result()
        streams[1] = 13
        try:
            forward()
        except RuntimeError as error:
            say(error=str(error))
        streams[1] = 0
        forward()


if __name__ == "__main__":
    main(sys.argv[1])
