import subprocess
import sys

import pytest
import torch

from benchmarks import results
from benchmarks.cases.workloads import HOST_PATHS
from benchmarks.run import machine


@pytest.mark.exhaustive
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is here")
def test_every_path_is_timed(tmp_path):
    pytest.importorskip("triton")
    # In another process, since the stand-in for the CUDA driver cannot be unloaded.
    command = [sys.executable, "-m", "benchmarks", "host", "--tiny", "--output", tmp_path / "host.json"]
    shown = subprocess.check_output(command, cwd=machine.ROOT, encoding="utf-8")
    assert results.load(tmp_path / "host.json")["cases"].keys() == HOST_PATHS.keys()
    assert all(path.title in shown for path in HOST_PATHS.values())
