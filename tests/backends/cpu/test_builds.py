"""Each algorithm is right on every instruction set, from both compilers, and under sanitizers."""

import importlib
import random

import pytest
import torch

from sdc_fast.backends.cpu import launch
from tests import extremes, harness
from tests.backends.cpu import builds
from tests.backends.cpu.cases import CASES, DENSE, DEPTHWISE, LAST

# A processor that runs one of these runs those before it.
SETS = ("portable", "avx2", "avx512")


def check_all(cases):
    return {name for case in cases for name in harness.check_variants("cpu", case)}


def check_extremes():
    """Reach the guard's paths."""
    for case in (DENSE, DENSE.but(dilation=2, padding=4, **LAST)):
        for data in (("patch", 0.0, "x"), ("elements", 0.0, "dy"), ("stripe", -9999.0, "x"), ("pixel", 1e9, "dy")):
            extremes.check("cpu", case, *data, "winograd")


def random_cases(count):
    rng = random.Random(0)
    return [harness.acceptable("cpu", harness.random_case(rng), "cpu") for _ in range(count)]


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("name", SETS)
def test_each_installed_instruction_set_is_right(name, threads):
    if SETS.index(name) > SETS.index(launch.instruction_set()):
        pytest.skip(f"this processor lacks {name}")
    extension = importlib.import_module(f"sdc_fast.backends.cpu._{name}")
    # However small the case, it is divided for this many threads.
    with builds.replacing(extension, thread_counter=lambda problem: lambda: threads):
        ran = check_all(CASES + random_cases(40))
        assert ran >= {"direct", "direct-by-sample", "direct-planar", "winograd", "depthwise"}
        check_extremes()


def test_sanitizers_find_nothing_and_work_falls_with_the_radius(tmp_path):
    """One test, because the two share a build that takes a while. Work is counted in basic blocks."""
    with builds.running(builds.build("sanitized", tmp_path)) as steps:
        check_all(CASES)
        check_extremes()

        def work(case, variant):
            steps.clear()
            harness.check("cpu", case.but(needs=(False, True, False)), variant)
            harness.check("cpu", case.but(needs=(True, False, False)), variant)
            return torch.tensor([steps[0], steps[1], steps[3]])  # The forward pass and each gradient.

        dense = DENSE.but(batch=1, channels=64, filters=64, size=16)
        for variant, case in (
            ("direct", dense),
            ("winograd", dense.but(channels=128, filters=128, size=24)),
            ("depthwise", DEPTHWISE.but(channels=32, filters=32, groups=32, size=28, kernel=13, padding=6)),
        ):
            whole, mixed, centre, none = (work(case.but(radius=r), variant) for r in (99, (99, -1), 0, -1))
            assert (mixed < 0.8 * whole).all(), variant  # Every other filter is dead, so this needs sorting.
            assert (centre < 0.8 * whole).all(), variant
            assert (none < centre).all(), variant


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in builds.BUILDS if name != "sanitized"])
def test_other_builds_are_right(name, tmp_path):
    if {"-mavx2"} <= set(builds.BUILDS[name][0]) and launch.instruction_set() == "portable":
        pytest.skip("this processor lacks avx2")
    with builds.running(builds.build(name, tmp_path)):
        check_all(CASES + random_cases(200))
        check_extremes()
