"""No kernel serves on a GPU before it has been compared with torch's convolution."""

import contextlib
import math
import threading
import warnings

import pytest
import torch

import sdc_fast
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch import search
from sdc_fast.backends.base import Pass
from tests import harness
from tests.dispatch.steps import CASE, LARGE_DEPTHWISE, PLAIN, capture, determinism, explained, is_timed, served

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def all_nan(which, result, radii):
    return result * math.nan


def one_element_off(spoilt):
    def spoil(which, result, radii):
        if which == spoilt:
            result[(-1,) * result.dim()] += 1e-3 * result.abs().max()
        return result

    return spoil


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(RuntimeWarning, match=match) as caught:
        yield
    assert len(caught) == 1


def test_by_timing_a_fast_wrong_variant_never_serves_and_one_warning_names_it(gpu):
    gpu.add("triton", fast=(20, 10), slow=(20, 50)).spoilers["fast"] = all_nan
    with one_warning(r"triton \(fast\) .* is wrong"):
        for case in (CASE, CASE, CASE.but(filters=5), CASE.but(batch=3)):
            assert served(gpu, case) == ["triton.slow"] * 3
    assert "fast is wrong: its output is off by nan" in explained().forward.reason


def test_by_the_rule_for_determinism_a_wrong_variant_never_serves(gpu):
    gpu.add("triton", tile=(20, 10)).spoilers["tile"] = all_nan
    cuda = gpu.add("cuda", direct=(20, 10))
    with determinism(), one_warning(r"triton \(tile\)"):
        assert served(gpu, LARGE_DEPTHWISE) == ["cuda.direct"] * 3
    gpu.new_process()
    cuda.spoilers["direct"] = one_element_off(Pass.WEIGHT_GRADIENT)
    with determinism(), one_warning(r"cuda \(direct\)"):
        assert served(gpu, LARGE_DEPTHWISE) == PLAIN


@pytest.mark.parametrize("mode", [contextlib.nullcontext, determinism])
@pytest.mark.parametrize("which", Pass, ids=lambda which: which.name)
def test_by_name_a_wrong_variant_raises_every_time_and_never_serves(gpu, which, mode):
    gpu.add("cuda", only=(20, 10)).spoilers["only"] = one_element_off(which)
    layer = sdc_fast.SDConv2d(4, 8, 3, backend="cuda")
    for _ in range(2):
        with mode(), pytest.raises(RuntimeError, match=r"backend='cuda' cannot run .* cuda \(only\) .* is wrong"):
            layer(torch.ones(2, 4, 6, 6, requires_grad=True))
    assert not gpu.served


@pytest.mark.parametrize("which", Pass, ids=lambda which: which.name)
def test_a_variant_still_serves_the_passes_that_it_gets_right(gpu, which):
    gpu.add("triton", fast=(20, 10), slow=(20, 50)).spoilers["fast"] = one_element_off(which)
    with one_warning("fast"):
        assert served(gpu) == ["triton.slow" if each == which else "triton.fast" for each in Pass]


@pytest.mark.parametrize("value", [0.0, math.inf])
def test_the_calls_own_operands_neither_hide_a_fault_nor_feign_one(gpu, value):
    gpu.add("triton", fast=(20, 10), slow=(20, 50)).spoilers["fast"] = lambda which, result, radii: result * 2
    layer = sdc_fast.SDConv2d(4, 8, 3, bias=False)
    with one_warning("fast"):
        layer(torch.full((2, 4, 6, 6), value))
    assert gpu.served == [(Pass.FORWARD, "triton.slow")]


@pytest.mark.parametrize("radius", [-1, 0, 1, 2, 3])
@pytest.mark.parametrize("filters", [1, 2, 9])
def test_a_fault_at_any_one_radius_is_found_though_the_call_has_no_such_filter(gpu, radius, filters):
    gpu.add("cuda", only=(20, 10)).spoilers["only"] = lambda which, result, radii: result + (radii == radius).any()
    case = CASE.but(kernel=7, padding=3, filters=filters, radius=0 if radius else 1, needs=(False,) * 3)
    with pytest.raises(RuntimeError, match="is wrong"):
        served(gpu, case, "cuda")


def test_a_kernel_cannot_pass_on_the_results_that_an_earlier_one_left_in_memory(gpu):
    left = {}

    def reused(which, result, radii):
        """Return the same block every time, as a caching allocator does."""
        return left.setdefault(which, result)

    def written(which, result, radii):
        return reused(which, result, radii).copy_(result)

    gpu.add("triton", first=(20, 90)).spoilers["first"] = written
    gpu.add("cuda", idle=(20, 10)).spoilers["idle"] = reused
    with one_warning(r"cuda \(idle\)"):
        assert explained().forward.backend == "triton"


def test_nor_on_the_expected_results_that_an_earlier_search_left(gpu, monkeypatch):
    made, empty = [], Problem.empty
    monkeypatch.setattr(Problem, "empty", lambda problem, shape: made.append(empty(problem, shape)) or made[-1])
    gpu.add("triton", tile=(20, 10))
    case = CASE.but(needs=(False,) * 3)
    served(gpu, case, "triton")
    (left,) = [tensor for tensor in made if tensor.shape == harness.problem_of(case).output_shape]
    gpu.add("cuda", idle=(20, 10)).spoilers["idle"] = lambda which, result, radii: left.clone()
    with pytest.raises(RuntimeError, match="is wrong"):
        served(gpu, case, "cuda")


def test_two_gradients_that_are_right_alone_and_wrong_together_do_not_serve_together(gpu):
    triton = gpu.add("triton", tile=(20, 10))
    plan_backward = triton.plan_backward

    def faulty(problem, picks, needs):
        run = plan_backward(problem, picks, needs)
        return (lambda *operands: (*run(*operands)[:2], operands[0].sum((0, 2, 3)) + 1)) if all(needs) else run

    triton.plan_backward = faulty
    with one_warning("bias gradient is off"):
        assert served(gpu)[1:] != ["triton.tile"] * 2


@pytest.mark.parametrize("stage", ["errors", "compile_errors"])
def test_a_variant_that_fails_gets_one_warning_and_another_try_in_the_next_process(gpu, stage):
    triton = gpu.add("triton", big=(20, 10), small=(20, 50))
    getattr(triton, stage)["big"] = RuntimeError("out of shared memory")
    with one_warning(r"triton \(big\) .* failed with RuntimeError: out of shared memory"):
        assert served(gpu) == served(gpu, CASE.but(batch=3)) == ["triton.small"] * 3
    with pytest.raises(RuntimeError, match=r"backend='triton' cannot run .* out of shared memory"):
        served(gpu, backend="triton")
    getattr(triton, stage).clear()
    gpu.new_process()
    assert served(gpu) == ["triton.big"] * 3


def test_a_compilation_that_fails_only_beside_others_is_no_fault(gpu):
    triton = gpu.add("triton", tile=(20, 10))
    precompile = triton.precompile
    triton.precompile = lambda program: precompile(program) if gpu.tuning or program in triton.compiled else 1 / 0
    assert served(gpu, backend="triton") == ["triton.tile"] * 3


def test_a_variant_that_cannot_even_be_planned_is_left_out(gpu):
    triton = gpu.add("triton", tile=(20, 10))
    triton.programs = lambda *_: 1 / 0
    with one_warning("ZeroDivisionError"):
        assert served(gpu) == PLAIN


def test_a_variant_that_was_wrong_once_stays_out_in_later_processes_until_the_compiler_changes(gpu):
    triton = gpu.add("triton", racy=(20, 10), sound=(20, 50))
    triton.spoilers["racy"] = all_nan
    for _ in range(2):
        with one_warning("racy"):
            assert served(gpu) == ["triton.sound"] * 3
        triton.spoilers.clear()
        gpu.new_process()
    triton.version = "2"
    assert served(gpu) == ["triton.racy"] * 3


def test_a_stored_choice_is_checked_again_before_it_serves(gpu):
    triton = gpu.add("triton", fast=(20, 10), slow=(20, 50))
    served(gpu)
    gpu.new_process()
    triton.spoilers["fast"] = all_nan
    with one_warning("fast"):
        assert served(gpu) == ["triton.slow"] * 3


def test_a_kernel_that_brings_the_gpu_down_is_named_with_the_way_round_it(gpu):
    def crash(which, result, radii):
        gpu.broken = True
        gpu.synchronize()

    gpu.add("triton", sound=(20, 50))
    gpu.add("cuda", wild=(20, 10)).spoilers["wild"] = crash
    forward_only = CASE.but(needs=(False,) * 3)
    with pytest.raises(RuntimeError, match=r"(?s)cuda \(wild\) .* illegal memory access.* SDC_FAST_DISABLE=cuda "):
        served(gpu, forward_only)
    gpu.new_process()
    with one_warning("wild"):
        assert served(gpu, forward_only) == ["triton.sound"]


@pytest.mark.parametrize(("disabled", "left"), [("triton", ["cuda.direct"] * 3), ("cuda, triton", PLAIN)])
def test_a_disabled_backend_is_not_touched_by_auto_and_still_answers_to_its_name(gpu, monkeypatch, disabled, left):
    triton = gpu.add("triton", tile=(20, 10))
    gpu.add("cuda", direct=(20, 50))
    served(gpu)
    gpu.new_process()
    monkeypatch.setenv("SDC_FAST_DISABLE", disabled)
    gpu.backends["triton"] = None
    assert served(gpu) == left
    assert explained().forward.declined["triton"] == "SDC_FAST_DISABLE names it"
    gpu.backends["triton"] = triton
    assert served(gpu, backend="triton") == ["triton.tile"] * 3


@pytest.mark.parametrize("mode", [contextlib.nullcontext, determinism])
def test_capture_with_no_warm_up_runs_nothing_unchecked(gpu, mode):
    triton = gpu.add("triton", tile=(20, 10))
    with mode():
        with capture(gpu):
            assert served(gpu, LARGE_DEPTHWISE) == PLAIN
            with pytest.raises(RuntimeError, match="during graph capture: run the same step once first"):
                served(gpu, LARGE_DEPTHWISE, "triton")
        assert not triton.tried
        for backend in ("auto", "triton"):
            served(gpu, LARGE_DEPTHWISE, backend)
            with capture(gpu):
                assert served(gpu, LARGE_DEPTHWISE, backend) == ["triton.tile"] * 3


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("full"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("the CUDA driver failed with CUDA_ERROR_OUT_OF_MEMORY"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_full_card_is_no_fault_of_the_variant(gpu, error, backend):
    triton = gpu.add("triton", greedy=(20, 10), lean=(20, 50))
    triton.errors["greedy"] = error
    assert served(gpu, backend=backend) == ["triton.lean"] * 3
    triton.errors.clear()
    gpu.new_process()
    assert served(gpu, backend=backend) == ["triton.greedy"] * 3


def test_the_rule_for_determinism_does_not_depend_on_free_memory(gpu):
    gpu.add("triton", tile=(20, 10)).errors["tile"] = torch.OutOfMemoryError("full")
    with determinism(), pytest.raises(torch.OutOfMemoryError):
        served(gpu, LARGE_DEPTHWISE)


def test_when_nothing_runs_the_warning_gives_the_causes(gpu):
    gpu.backends["masked"].errors["shared"] = RuntimeError("the first cause")
    gpu.add("triton", tile=(20, 10)).errors["tile"] = ValueError("the second cause")
    with one_warning(r"(?s)could not tune.*the second cause.*the first cause"):
        assert served(gpu) == served(gpu, CASE.but(batch=3)) == PLAIN


def test_if_torch_cannot_make_the_expected_results_nothing_of_ours_serves(gpu):
    def no_float64(which, result, radii):
        if result.dtype == torch.float64:
            raise RuntimeError("no engine for float64")
        return result

    gpu.backends["masked"].spoilers["shared"] = no_float64
    gpu.add("triton", tile=(20, 10))
    with one_warning("no engine for float64"):
        assert served(gpu) == PLAIN
    with pytest.raises(RuntimeError, match="no engine for float64"):
        served(gpu, backend="triton")


def test_a_warning_that_the_user_made_an_error_leaves_no_wrong_kernel_behind(gpu):
    gpu.add("triton", fast=(20, 10), slow=(20, 50)).spoilers["fast"] = all_nan
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning):
        warnings.simplefilter("error")
        served(gpu)
    assert served(gpu) == ["triton.slow"] * 3


def test_a_first_call_keeps_to_ten_seconds_and_later_processes_finish_the_search(gpu):
    for name in ("triton", "cuda"):
        tiles = {f"tile{index}": (20, 100 - 10 * index) for index in range(3)}
        gpu.add(name, **tiles, general=(20, 150)).compile_seconds = 0.7
    winners = []
    while is_timed(gpu):
        assert gpu.now < 10
        winners.append(served(gpu))
        gpu.new_process()
        gpu.now = gpu.busy_until = 0.0
    assert winners == [[f"triton.tile{index}"] * 3 for index in range(3)]


def test_a_search_that_cudnns_warm_up_cut_short_is_not_final(gpu):
    gpu.add("triton", first=(20, 90), second=(20, 10), general=(20, 95))
    masked, delays = gpu.backends["masked"], [search.TIMING_SECONDS]

    def warm_up(which, result, radii):
        if delays and result.dtype == torch.float32:
            gpu.launch(delays.pop(), 0)
        return result

    masked.spoilers["shared"] = warm_up
    assert served(gpu) == ["triton.first"] * 3
    gpu.new_process()
    assert served(gpu) == ["triton.second"] * 3


def test_programs_compile_side_by_side_each_once_and_nothing_runs_meanwhile(gpu, monkeypatch):
    monkeypatch.setattr(search, "MAX_COMPILE_THREADS", 2)
    monkeypatch.setattr(search.os, "cpu_count", lambda: 2)
    both, seen = threading.Barrier(2, timeout=20), []
    fakes = [gpu.add(name, one=(20, 10), two=(20, 20)) for name in ("triton", "cuda")]

    def precompile(program):
        if not gpu.tuning and threading.current_thread() is not threading.main_thread():
            both.wait()
            seen.append((program, sum(len(fake.tried) for fake in fakes)))

    for fake in fakes:
        fake.programs, fake.precompile = lambda *_, name=fake.name: [name], precompile
    served(gpu, CASE.but(needs=(False, True, True)))
    assert sorted(seen) == [("cuda", 0), ("triton", 0)]
