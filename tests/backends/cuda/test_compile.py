"""What NVRTC makes of the kernels, for cards from Pascal on."""

import random
from unittest import mock

import pytest
import torch

from sdc_fast.backends.base import Pass
from sdc_fast.backends.cuda import plans
from tests import harness
from tests.backends.cuda import offline
from tests.backends.cuda.cases import BFLOAT, HALF, LAST, REAL, SMALL, problem_of
from tests.backends.cuda.offline import PASCAL, nvrtc

STATIC_SHARED_BYTES = 48 * 1024


def _programs(case):
    problem = problem_of(case)
    return {
        launch.program: f"{launch.program.kernel}, {which.name}, {variant}"
        for which in Pass
        for variant in plans.variants(problem, which, 28)
        for launch in plans.launches(problem, which, variant, 28)
    }


def _assert_fits(case, architecture):
    for program, name in _programs(case).items():
        built = offline.build(program, architecture)
        # NVRTC 12.9 announces the end of Pascal support, which says nothing about the source.
        assert "warning" not in built.log.replace("warning: Architectures prior to", ""), built.log
        assert built.shared_bytes <= STATIC_SHARED_BYTES, name
        assert built.registers * program.threads <= 2**16, name
        assert built.local_bytes == 0, f"{name} spills {built.local_bytes} bytes for {case}"


@pytest.mark.parametrize(
    ("case", "architecture"),
    [
        (REAL["ResNet-32 stage 2"], PASCAL),
        (REAL["ResNet-50 stage 2"].but(**LAST), PASCAL),
        (REAL["dense, stride 2"].but(**LAST), PASCAL),
        (REAL["EfficientNet 5x5, stride 2"].but(**BFLOAT), PASCAL),
        (SMALL["naive, huge steps"], PASCAL),
        (REAL["EfficientNet 3x3"].but(**LAST, **HALF), 75),
        (REAL["ResNet-32 stage 3"], 86),
        (REAL["ConvNeXt stage 1"].but(**LAST, **BFLOAT), 90),
        (REAL["RepLKNet 31x31"].but(**BFLOAT), 90),
    ],
    ids=str,
)
def test_every_variant_fits_the_card(case, architecture):
    _assert_fits(case, architecture)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [PASCAL, 90])
@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
@pytest.mark.parametrize("name", REAL)
def test_every_real_layer_fits_the_card(name, layout, architecture):
    case = REAL[name].but(**layout)
    _assert_fits(case.but(**BFLOAT) if architecture > PASCAL and case.groups == case.channels else case, architecture)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(21))
def test_random_cases_fit_each_card_in_turn(seed):
    case = harness.random_case(random.Random(seed), per="filter", dtype=torch.float32)
    _assert_fits(case, (PASCAL, 70, 75, 80, 86, 89, 90)[seed % 7])


@pytest.mark.parametrize(
    "name",
    [
        "ResNet-32 stage 2",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in REAL if name.startswith(("ResNet-50", "dense"))),
    ],
)
def test_the_dense_main_loop_is_mostly_multiply_adds_on_pascal(name):
    for program, what in _programs(REAL[name]).items():
        if program.kernel != "finish":
            loops = offline.pascal_loops(offline.build(program, PASCAL).code, program.kernel)
            # Of the loops over a full-radius row, which hold more multiply-adds than those of any other radius. In
            # Winograd's kernels the loaders' loops hold more still, and the one to judge is that over a chunk's k.
            least = 32 if "winograd" in program.kernel else max(products for products, _ in loops) / 4
            share = max(products / length for products, length in loops if products >= least)
            assert 0.7 <= share < 1, what


def test_machine_code_is_kept_on_disk_and_a_damaged_entry_costs_a_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("SDC_FAST_CACHE", str(tmp_path))
    first, second, *_ = _programs(SMALL["naive, a long kernel"])
    with mock.patch.object(nvrtc, "build", wraps=nvrtc.build) as build:
        code = nvrtc.cubin(first, 80)
        assert code.startswith(b"\x7fELF") and nvrtc.cubin(first, 80) == code and build.call_count == 1
        (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
        entry.write_bytes(entry.read_bytes()[:-9])
        assert nvrtc.cubin(first, 80) == code and build.call_count == 2
        assert code not in (nvrtc.cubin(first, 90), nvrtc.cubin(second, 80))
        edited = {name: f"{text}\n// Edited.\n" for name, text in nvrtc.files().items()}
        monkeypatch.setattr(nvrtc, "files", lambda: edited)
        nvrtc.cubin(first, 80)
        assert build.call_count == 5


def test_a_failed_compilation_shows_the_log():
    program = next(iter(_programs(SMALL["naive, a long kernel"])))
    with pytest.raises(RuntimeError, match='identifier "TRANSPOSED" is undefined'):
        nvrtc.build(program._replace(constants=program.constants[1:]), 80)
