"""The real backends go through the real tuner: their kernels in the simulators, and their plans at full size."""

import contextlib
import functools
import random

import pytest
import torch

from sdc_fast import backends
from sdc_fast._core.problem import describe
from sdc_fast._dispatch import candidates, search, select, timer
from sdc_fast._dispatch.plan import passes_of
from sdc_fast.backends.base import Pass
from tests.backends.cuda import fixture as cuda_fixture
from tests.backends.triton import fixture as triton_fixture
from tests.backends.triton.offline import GPUS, planning_for
from tests.dispatch.steps import LARGE_DEPTHWISE, determinism, explained, served
from tests.harness import Case

pytestmark = pytest.mark.filterwarnings("error:sdc_fast")
REAL = {name: backends.load(name) for name in ("triton", "cuda", "fft", "masked")}
DENSE = Case(batch=1, channels=8, filters=8, size=5, scale=True)
SMALL_DEPTHWISE = LARGE_DEPTHWISE.but(batch=1, channels=4, filters=4, groups=4, size=5)


def install(gpu, monkeypatch, name):
    """Put a real backend on the pretend GPU. The simulators need no compiler."""
    monkeypatch.setattr(REAL[name], "compilers", lambda: "simulator")
    monkeypatch.setattr(REAL[name], "precompile", lambda program: None)
    gpu.backends[name] = REAL[name]


@pytest.fixture
def simulate(gpu, monkeypatch):
    """Return a function that puts a backend into its simulator. Masked's times are slow, and the others' equal."""

    def measure(call):
        before = gpu.now
        call()
        return timer.Timing(1e-3, 1e-3) if gpu.now > before else timer.Timing(1e-5, 1e-5)

    monkeypatch.setattr(timer, "measure", measure)
    simulators = {"triton": triton_fixture.interpreter, "cuda": lambda: cuda_fixture.installed(cuda_fixture.Emulator())}
    with contextlib.ExitStack() as stack:

        def enter(name):
            stack.enter_context(simulators.get(name, contextlib.nullcontext)())
            install(gpu, monkeypatch, name)

        yield enter


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("triton", DENSE),
        ("cuda", DENSE),
        ("fft", SMALL_DEPTHWISE.but(kernel=13, padding=6)),
        *(
            pytest.param(name, case, marks=pytest.mark.exhaustive)
            for name in ("triton", "cuda")
            for case in (
                DENSE.but(channels=32, filters=32, layout="channels_last"),
                DENSE.but(stride=2, filters=2, bias=False),
                SMALL_DEPTHWISE.but(dtype=torch.float16),
                SMALL_DEPTHWISE.but(kernel=7, dtype=torch.bfloat16, layout="channels_last"),
            )
        ),
    ],
    ids=str,
)
def test_every_variant_passes_its_check_and_the_winner_serves(gpu, simulate, name, case):
    simulate(name)
    assert not served(gpu, case), "masked ran a pass"
    for verdict in explained(case):
        assert verdict.backend == name
        assert "us to run" in verdict.reason


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_launch_that_drops_its_last_block_is_caught_on_every_route(gpu, simulate, monkeypatch, name):
    if name == "triton":
        from sdc_fast.backends.triton.launch import InterpretedKernel

        bind = InterpretedKernel.bind
        monkeypatch.setattr(InterpretedKernel, "bind", lambda self, grid, *sizes: bind(self, grid - 1, *sizes))
    else:
        kernel = cuda_fixture.Emulator.kernel
        monkeypatch.setattr(
            cuda_fixture.Emulator, "kernel", lambda self, at: kernel(self, at._replace(blocks=at.blocks - 1))
        )
    simulate(name)
    monkeypatch.setattr(candidates, "MAX_VARIANTS", 1)
    case = SMALL_DEPTHWISE.but(needs=(False,) * 3)
    for mode in (contextlib.nullcontext, determinism):
        gpu.new_process()
        with mode():
            with pytest.raises(RuntimeError, match="is wrong"):
                served(gpu, case, name)
            with pytest.warns(RuntimeWarning, match=f"{name} .* is wrong"):
                served(gpu, case)


# A ResNet-50 with a feature pyramid: each 3x3 layer's channels and stride, and how much smaller its input is than the
# image.
DETECTOR = [(64, 1, 4), (128, 2, 4), (128, 1, 8), (256, 2, 8), (256, 1, 16), (512, 2, 16), (512, 1, 32)]
DETECTOR += [(256, 1, 4), (256, 1, 8), (256, 1, 32), (256, 1, 64)]
# A program takes about 0.3 s of NVRTC or 0.5 s of Triton, and four cores compile at once.
COMPILE_SECONDS = {"cuda": 0.3 / 4, "triton": 0.5 / 4}
# Multiply-adds a second, of a GeForce card in float64 and in float32.
EXACT_SPEED, KERNEL_SPEED = 2e11, 8e12


class PretendTrial:
    """Makes no operands. It finds every kernel right, and charges the clock for the work."""

    def __init__(self, gpu, problem, needs, radii):
        self._gpu, self._has_expected = gpu, False
        self._work = problem.batch * problem.out_channels * problem.group_channels * problem.taps
        self._work *= problem.out_size[0] * problem.out_size[1]
        self._passes = len(passes_of(needs))

    def step(self, combination):
        passes = sum(2 if candidate.backend == "masked" else 1 for candidate in combination)
        return functools.partial(self._gpu.launch, 1e-4, passes * self._work / KERNEL_SPEED)

    passes = step

    def comparisons(self, combinations):
        self._gpu.launch(0 if self._has_expected else self._passes * self._work / EXACT_SPEED, 0)
        self._has_expected = True
        return [(combination, self.step(combination)) for combination in combinations]


@pytest.mark.parametrize(
    ("backend", "mode", "images"),
    [
        ("cuda", contextlib.nullcontext, 16),
        ("cuda", determinism, 16),
        *(
            pytest.param(backend, mode, 300, marks=pytest.mark.exhaustive)
            for backend in ("auto", "triton", "cuda")
            for mode in (contextlib.nullcontext, determinism)
        ),
    ],
)
def test_a_detectors_changing_images_cost_under_a_minute(gpu, monkeypatch, backend, mode, images):
    compiled = set()

    def precompile(name, program):
        gpu.launch(0 if program in compiled else COMPILE_SECONDS[name], 0)
        compiled.add(program)

    for name in COMPILE_SECONDS if backend == "auto" else [backend]:
        install(gpu, monkeypatch, name)
        monkeypatch.setattr(REAL[name], "precompile", functools.partial(precompile, name))
        monkeypatch.setattr(REAL[name], "refusal", lambda problem: None)
    monkeypatch.setattr(search, "Trial", functools.partial(PretendTrial, gpu))
    rng, needs, slowest = random.Random(0), (True, True, False), 0
    with cuda_fixture.installed(cuda_fixture.Emulator(132)), planning_for(GPUS[90]), mode():
        for _ in range(images):
            height, width = 32 * rng.randint(15, 25), 32 * rng.randint(20, 42)
            for channels, stride, shrink in DETECTOR:
                shapes = (2, channels, height // shrink, width // shrink), (channels, channels, 3, 3)
                options = (stride, stride), (1, 1), (1, 1), 1, False, torch.float32, torch.device("cpu")
                problem, began = describe(*shapes, "filter", *options)._replace(bias=False), gpu.now
                choices = select.decide(backend, problem, needs).choices
                slowest = max(slowest, gpu.now - began)
                step = tuple(candidates.Candidate(which, *choices[which]) for which in Pass)
                assert compiled.issuperset(program for _, program in candidates.programs(problem, step))
    assert gpu.now < 60
    assert slowest < 10
