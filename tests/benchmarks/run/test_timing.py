import platform
import shutil
import subprocess
import sys
import time

import pytest
import torch

from benchmarks.options import MODES, PRECISIONS
from benchmarks.run import machine, timing
from benchmarks.run.memory import peak_bytes

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


class Machine:
    """A clock on which a step takes a second longer when another step ran before it."""

    def __init__(self, monkeypatch):
        self.now, self.calls = 0.0, []
        monkeypatch.setattr(timing, "clock", lambda: self.now)

    def step(self, name, seconds):
        def run():
            self.now += seconds + (self.calls[-1:] != [name])
            self.calls.append(name)

        return run


def test_steps_take_turns_and_short_ones_are_timed_warm(monkeypatch):
    monkeypatch.setattr(timing, "LONG_SECONDS", 1.0)
    fake = Machine(monkeypatch)
    found = timing.in_turns({"a": fake.step("a", 0.5), "b": fake.step("b", 2.0)}, seconds=0, min_rounds=3)
    assert "".join(fake.calls) == "aabb" + "aab" + "baa" + "aab"
    assert found == {"a": (0.5, 0.5, 0.5, 3), "b": (3.0, 2.5, 3.0, 3)}


def test_short_steps_are_repeated_and_rounds_fill_the_time(monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1.0)
    monkeypatch.setattr(timing, "LONG_SECONDS", 1.0)
    fake = Machine(monkeypatch)
    assert timing.in_turns({"a": fake.step("a", 0.25)}, seconds=10)["a"] == (0.25, 0.25, 0.25, 8)
    assert len(fake.calls) == 2 + 8 * 5


def test_median_and_quartiles(monkeypatch):
    times = iter([9.0, 1.0, 3.0, 2.0, 4.0])
    monkeypatch.setattr(timing, "time_once", lambda step, repeats: next(times))
    assert timing.in_turns({"a": list}, 0, 5, {"a": 1.0})["a"] == (3.0, 2.0, 4.0, 5)


@pytest.mark.parametrize(
    ("ours", "baseline", "holds"), [(1.0, 0.96, True), (1.0, 0.94, False), (44e-6, 20e-6, True), (46e-6, 20e-6, False)]
)
def test_floor(ours, baseline, holds):
    assert timing.holds_floor(ours, baseline) is holds


@needs_glibc
def test_kept_pages_do_not_fault_again():
    script = """
import resource, sys
sys.modules["torch"] = sys  # Slow to import, and not used here.
from benchmarks.run.timing import keep_pages
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * (2**26 + len(sys.argv))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
faults()
usual = faults()
keep_pages()
faults()
assert faults() <= usual // 10, usual
"""
    subprocess.run([sys.executable, "-c", script], cwd=machine.ROOT, check=True)


def test_peak_memory_counts_a_temporary_and_not_what_was_there():
    device = machine.default_device()
    there = torch.ones(2**23, device=device)

    def step():
        temporary = there + 1
        time.sleep(0.2)
        return temporary.sum()

    found = peak_bytes(step, device)
    if found is None:
        pytest.skip("this platform's memory is not measured")
    assert found == pytest.approx(2**25, rel=0.1)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_peaks_are_work_over_time(monkeypatch):
    monkeypatch.setattr(machine, "COPY_BYTES", 1024)
    monkeypatch.setattr(machine, "_fastest", lambda step: 2.0)
    found = machine.peaks(torch.device("cpu"))
    assert found["bytes"] == 1024
    assert found["flops"]["float32"] / machine.PEAK_STEPS / torch.get_num_threads() in (4 * 12, 8 * 12, 4 * 24, 16 * 24)


@pytest.mark.parametrize(
    ("capability", "lacking"),
    [
        ((6, 1), {"compiled", "tf32", "bfloat16", "autocast-bfloat16"}),
        ((7, 5), {"tf32", "bfloat16", "autocast-bfloat16"}),
        ((8, 0), set()),
    ],
)
def test_what_a_card_lacks(monkeypatch, capability, lacking):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    gpu = torch.device("cuda")
    found = {mode for mode in MODES if machine.lacks(gpu, mode, "float32")}
    assert found | {precision for precision in PRECISIONS if machine.lacks(gpu, "eager", precision)} == lacking


def test_flags_follow_the_precision_and_come_back():
    def flags():
        cudnn = torch.backends.cudnn
        return cudnn.benchmark, cudnn.conv.fp32_precision == "tf32", torch.get_num_threads()

    before = flags()
    for precision in ("float32", "tf32"):
        with machine.configured(precision, threads=3):
            assert flags() == (True, precision == "tf32", 3)
        assert flags() == before
