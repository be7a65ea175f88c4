"""Which step wins on a GPU, when a search is held, and what is remembered. The clock is a pretend one."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import sdc_fast
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch import autotune, record, search, select
from sdc_fast.backends.base import Pass
from tests import harness
from tests.dispatch.steps import CASE, LARGE_DEPTHWISE, PLAIN, capture, determinism, explained, is_timed, served

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FORWARD_ONLY = CASE.but(needs=(False,) * 3)


def test_each_pass_goes_to_its_fastest_variant_and_is_timed_once(gpu):
    gpu.add("triton", wide=[(20, 300), (20, 90), (20, 900)], narrow=[(20, 400), (20, 50), (20, 900)])
    gpu.add("cuda", only=[(10, 250), (10, 80), (10, 60)])
    assert served(gpu) == ["masked.shared", "triton.narrow", "cuda.only"]
    assert not is_timed(gpu)


def test_where_cudnn_wins_a_layers_step_is_the_bare_masks(gpu):
    def operators(backend):
        layer = sdc_fast.SDConv2d(4, 8, 3, backend=backend)
        layer(torch.ones(2, 4, 6, 6)).sum().backward()
        x = torch.ones(2, 4, 6, 6)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = layer(x)
            y.sum().backward()
        return y.grad_fn.name(), [event.name for event in profile.events()]

    gpu.add("triton", slow=(20, 230))
    node, names = operators("auto")
    assert node == "ConvolutionBackward0"
    assert names == operators("masked")[1]


@pytest.mark.parametrize(
    ("masked", "ours", "eager", "captured"),
    [
        ((500, 500), {"quick": (20, 130), "lean": (150, 60)}, "lean", "lean"),
        ((500, 500), {"quick": (20, 70), "lean": (150, 60)}, "quick", "lean"),
        ((150, 60), {"quick": (20, 130)}, None, None),
        ((20, 130), {"lean": (150, 60)}, "lean", "lean"),
        ((20, 130), {"lean": (400, 60)}, None, "lean"),
        ((150, 20), {"quick": (20, 25)}, "quick", "quick"),
        ((500, 500), {"heavy": (40, 15), "light": (41, 5)}, "light", "light"),
    ],
    ids=[
        "a quick launch does not excuse twice the device time",
        "nor does a little device time excuse a slow launch",
        "masked is faster on the device",
        "masked is slower on the device",
        "ours is much slower than masked in eager mode only",
        "capture keeps to what the warm-up gave cuDNN",
        "both wait for the host",
    ],
)
def test_the_pick_is_never_much_worse_whether_the_host_or_the_device_is_the_bound(gpu, masked, ours, eager, captured):
    gpu.add("masked", shared=masked)
    gpu.add("triton", **ours)
    assert served(gpu, FORWARD_ONLY) == ([f"triton.{eager}"] if eager else PLAIN)
    with capture(gpu):
        assert served(gpu, FORWARD_ONLY) == ([f"triton.{captured}"] if captured else PLAIN)


def test_whole_steps_are_compared_so_one_backend_can_beat_the_best_of_each_pass(gpu):
    gpu.add("masked", shared=(100, 10))
    gpu.add("triton", tile=[(500, 10), (60, 10), (500, 10)])
    assert served(gpu, CASE.but(needs=(True, False, False))) == ["masked.shared", "triton.tile"]
    assert served(gpu) == PLAIN


@pytest.mark.parametrize("needs", [(0, 0, 0), (1, 0, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1)], ids=str)
def test_gradients_that_are_not_needed_are_not_tuned(gpu, needs):
    triton = gpu.add("triton", tile=(20, 30))
    served(gpu, CASE.but(needs=tuple(map(bool, needs))))
    assert {which for which, *_ in triton.tried} == {0, *(1 + index for index in (0, 1) if needs[index])}


def test_fft_serves_auto_and_has_no_name(gpu):
    gpu.add("fft", whole=(20, 30))
    assert served(gpu, LARGE_DEPTHWISE) == ["fft.whole"] * 3
    with determinism():
        assert served(gpu, LARGE_DEPTHWISE) == PLAIN
    with pytest.raises(ValueError, match="backend must be one of"):
        served(gpu, backend="fft")


@pytest.mark.parametrize("radius", [None, 0, "tensor"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_rank_and_the_whole_kernel_are_tuned(gpu, rank, radius):
    gpu.add("triton", tile=(20, 30))
    x, w = torch.randn(2, 3, *[5] * rank), torch.randn(4, 3, *[3] * rank, requires_grad=True)
    radius = torch.tensor([1, 0, -1, 1]) if radius == "tensor" else radius
    y = getattr(sdc_fast, f"conv{rank}d")(x, w, radius)
    torch.testing.assert_close(y, getattr(sdc_fast.reference, f"conv{rank}d")(x, w, radius))
    assert gpu.served == [(Pass.FORWARD, "triton.tile")]
    assert sdc_fast.explain(x, w, radius).weight_gradient.backend == "triton"


def test_a_layer_is_timed_at_its_rate_and_a_call_on_its_own_radii(gpu):
    def timed_radii(rate):
        case, triton = CASE.but(filters=60, radius=1), gpu.add("triton", tile=(20, 30))
        problem = harness.problem_of(case)._replace(tuning_rate=rate)
        select.select("auto", problem, (False,) * 3, harness.encoded(harness.operands(case)))
        return triton.tried[-1][2]

    assert (timed_radii(None) == 1).all()
    assert 45 < (timed_radii(0.9) < 1).sum() < 60


def test_tuning_draws_from_no_global_generator(gpu):
    gpu.add("triton", tile=(20, 30))
    state = torch.get_rng_state()
    assert is_timed(gpu)
    assert torch.equal(state, torch.get_rng_state())


def test_tuning_holds_on_to_no_tensor_even_without_the_garbage_collector(gpu, monkeypatch):
    triton = gpu.add("triton", broken=(20, 10), tile=(20, 30))
    triton.spoilers["broken"] = lambda *_: 1 / 0
    made, empty = [], Problem.empty

    def watched(problem, shape):
        tensor = empty(problem, shape)
        made.extend([weakref.ref(tensor)] * gpu.tuning)
        return tensor

    monkeypatch.setattr(Problem, "empty", watched)
    gc.disable()
    try:
        with pytest.warns(RuntimeWarning):
            served(gpu)
        assert made and not any(reference() is not None for reference in made)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.device("meta"),
        forward_ad.dual_level,
    ],
    ids=["no_grad", "inference_mode", "autocast", "default device", "forward mode"],
)
def test_a_first_call_in_any_mode_is_checked_and_leaves_training_sound(gpu, mode):
    triton = gpu.add("triton", tile=(20, 30))
    x, w, radius, bias, scale, _ = harness.operands(CASE)
    with mode():
        y = sdc_fast.conv2d(x, w, radius, bias, padding=1, ring_scale=scale, backend="triton")
    harness.assert_close(y, harness.expected(CASE, harness.operands(CASE))[0], harness.TOLERANCES[y.dtype])
    assert triton.tried
    assert served(gpu, backend="triton") == ["triton.tile"] * 3


def test_saved_tensor_hooks_see_nothing_of_the_tuning(gpu):
    gpu.add("triton", tile=(20, 30))
    layer, counts = sdc_fast.SDConv2d(4, 8, 3), []
    for _ in range(2):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            layer(torch.ones(2, 4, 6, 6))
        counts.append(len(saved))
    assert counts == [2, 2]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_first_call_under_checkpointing(gpu, reentrant):
    """The reentrant kind first asks for gradients in the middle of a backward pass."""
    gpu.add("triton", tile=(20, 30))
    layer, x = sdc_fast.SDConv2d(4, 8, 3, rate=0.5), torch.randn(2, 4, 6, 6, requires_grad=True)
    gradients = []
    for forward in (lambda x: checkpoint(layer, x, use_reentrant=reentrant), layer):
        torch.manual_seed(0)
        layer.zero_grad()
        forward(x).square().sum().backward()
        gradients.append(layer.weight.grad)
    assert torch.equal(*gradients)
    assert {name for _, name in gpu.served} == {"triton.tile"}


def test_second_derivatives_run_on_checked_kernels(gpu):
    gpu.add("triton", tile=(20, 30))
    x, w, radius, *_ = harness.operands(CASE.but(radius=1))

    def penalty_gradient(convolve):
        leaves = [t.clone().requires_grad_() for t in (x, w)]
        (dx,) = torch.autograd.grad(convolve(*leaves, radius).square().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), leaves[1])[0]

    harness.assert_close(penalty_gradient(sdc_fast.conv2d), penalty_gradient(sdc_fast.reference.conv2d).double(), 2e-5)


def test_threads_that_meet_a_problem_together_share_one_search(gpu):
    triton = gpu.add("triton", tile=(20, 30))
    served(gpu, FORWARD_ONLY.but(filters=3))
    alone, start = len(triton.tried), threading.Barrier(3, timeout=20)
    tensors = harness.operands(FORWARD_ONLY)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: (start.wait(), harness.run("auto", FORWARD_ONLY, tensors)), range(3)))
    assert len(triton.tried) == 2 * alone


def test_the_next_process_times_nothing_and_touches_no_loser(gpu):
    triton = gpu.add("triton", slow=(20, 90), fast=(20, 30))
    served(gpu)
    assert "read from the cache" not in explained().forward.reason
    gpu.new_process()
    triton.tried.clear()
    assert not is_timed(gpu)
    assert {variant for _, variant, _ in triton.tried} == {"fast"}
    assert "read from the cache" in explained().forward.reason


@pytest.mark.parametrize("change", ["card", "slice", "compiler", "variants", "source", "benchmark", "damage"])
def test_a_stored_choice_is_not_used_after_a_change(gpu, change, tmp_path, monkeypatch):
    triton = gpu.add("triton", tile=(20, 30))
    served(gpu)
    if change == "damage":
        for entry in tmp_path.rglob("*.entry"):
            entry.write_bytes(entry.read_bytes()[:-1])
    else:
        monkeypatch.setattr(
            *{
                "card": (gpu, "name", "Pretend 200"),
                "slice": (gpu, "multi_processor_count", 14),
                "compiler": (triton, "version", "2"),
                "variants": (triton, "costs", {"new": (20, 25), "tile": (20, 30)}),
                "source": (record, "_source_digest", lambda: "edited"),
                "benchmark": (torch.backends.cudnn, "benchmark", not torch.backends.cudnn.benchmark),
            }[change]
        )
    for timed in (True, False):
        gpu.new_process()
        assert is_timed(gpu) == timed


def test_tf32_has_a_choice_of_its_own(gpu):
    gpu.add("triton", tile=(20, 30))
    timed = []
    for tf32 in (True, False, True, False):
        with harness.precision(tf32):
            timed.append(is_timed(gpu))
    assert timed == [True, True, False, False]


def test_the_sources_that_key_a_choice_include_every_gpu_kernel():
    names = {(path.parent.name, path.suffix) for path in record.sources()}
    assert {("kernels", ".py"), ("_dispatch", ".py")} <= names
    assert {".cu", ".cuh"} <= {suffix for _, suffix in names}


def test_an_unwritable_cache_costs_only_a_search_in_each_process(gpu, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    gpu.add("triton", tile=(20, 30))
    assert served(gpu) == ["triton.tile"] * 3
    gpu.new_process()
    assert is_timed(gpu)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_stored_choice_serves_a_new_process_that_begins_with_capture(gpu, backend):
    gpu.add("triton", quick=(20, 70), lean=(150, 60))
    assert served(gpu, FORWARD_ONLY, backend) == ["triton.quick"]
    gpu.new_process()
    with capture(gpu):
        assert served(gpu, FORWARD_ONLY, backend) == ["triton.lean"]


def test_fft_is_captured_only_by_a_process_that_has_run_it(gpu):
    gpu.add("fft", whole=(20, 30))
    served(gpu)
    with capture(gpu):
        assert served(gpu) == ["fft.whole"] * 3
        gpu.new_process()
        assert served(gpu) == PLAIN


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        (CASE, PLAIN),
        (LARGE_DEPTHWISE.but(kernel=3), PLAIN),
        (CASE.but(channels=1, kernel=7, padding=3), PLAIN),
        (LARGE_DEPTHWISE, ["triton.general"] * 3),
        (CASE.but(per="sample"), ["triton.general"] * 3),
    ],
    ids=str,
)
def test_determinism_follows_its_rule_whatever_was_timed(gpu, case, wanted):
    gpu.add("triton", special=(20, 10), general=(20, 900))
    gpu.add("cuda", only=(20, 30))
    served(gpu, case)
    torch.use_deterministic_algorithms(True)
    try:
        assert not is_timed(gpu, case)
        assert served(gpu, case) == wanted
    finally:
        torch.use_deterministic_algorithms(False)


def sized(side, case=FORWARD_ONLY):
    return case.but(size=(side, 5))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, determinism])
@pytest.mark.parametrize("backend", ["auto", "cuda"])
def test_changing_image_sizes_cost_under_a_minute_and_stay_on_our_kernels(gpu, backend, mode):
    cuda = gpu.add("cuda", special=(20, 30), general=(20, 60))
    cuda.compile_seconds = 1.0
    layers = [LARGE_DEPTHWISE.but(channels=width, filters=width, groups=width) for width in (4, 5, 6)]
    with mode():
        for side in range(5, 25):
            last = [served(gpu, sized(side, layer), backend) for layer in layers]
    assert gpu.now < 60
    assert last == [["cuda.general"] * 3] * len(layers)


def test_under_determinism_each_size_is_checked_while_the_budget_lasts(gpu, monkeypatch):
    triton, counts = gpu.add("triton", tile=(20, 30)), []
    with determinism():
        for side in (5, 6, 7):
            monkeypatch.setattr(autotune, "BUDGET_SECONDS", 0 if side == 7 else 30)
            assert served(gpu, sized(side), "triton") == ["triton.tile"]
            counts.append(len(triton.tried))
    assert counts == [1, 2, 2]


@pytest.fixture
def no_budget(monkeypatch):
    for name, value in (("BUDGET_SECONDS", 0), ("STOPGAP_CALLS", 2), ("STOPGAP_RENEWALS", 2)):
        monkeypatch.setattr(autotune, name, value)


def test_a_stopgap_is_masked_where_the_variant_for_any_size_lost_to_it(gpu, no_budget):
    gpu.add("triton", special=(20, 30), general=(20, 900))
    assert [served(gpu, sized(side)) for side in (5, 6)] == [["triton.special"], PLAIN]


def test_a_stopgap_runs_no_program_that_is_unchecked(gpu, no_budget):
    triton = gpu.add("triton", general=(20, 30))
    triton.programs = lambda problem, which, variant: [(variant, problem.in_size[0] > 5)]
    assert [served(gpu, sized(side)) for side in (5, 6)] == [["triton.general"], PLAIN]
    served(gpu, sized(5), "triton")
    triton.spoilers["general"] = lambda which, result, radii: result + 1
    with pytest.raises(RuntimeError, match="is wrong"):
        served(gpu, sized(6), "triton")


def test_a_size_that_recurs_in_a_steady_layer_gets_its_search(gpu, no_budget):
    gpu.add("triton", special=(20, 30), general=(20, 60))
    served(gpu, sized(5))
    assert [served(gpu, sized(6))[0] for _ in range(6)] == ["triton.general"] * 4 + ["triton.special"] * 2


def test_no_size_of_a_changing_layer_does_until_explain_asks(gpu, no_budget):
    gpu.add("triton", special=(20, 30), general=(20, 60))
    for side in range(5, 7 + autotune.MAX_STEADY_SIZES):
        served(gpu, sized(side, CASE))
    for side in (6, 6 + autotune.MAX_STEADY_SIZES):
        assert {served(gpu, sized(side, CASE))[0] for _ in range(6)} == {"triton.general"}
        assert explained(sized(side, CASE)).forward.variant == "special"
        assert served(gpu, sized(side, CASE)) == ["triton.special"] * 3


def test_a_stopgap_does_not_end_between_a_checkpointed_call_and_its_repeat(gpu, no_budget):
    gpu.add("triton", special=(20, 30), general=(20, 900))
    layer = sdc_fast.SDConv2d(4, 4, 3, padding=1)
    layer(torch.ones(2, 4, 5, 5, requires_grad=True))
    for _ in range(4):
        x = torch.ones(2, 4, 6, 6, requires_grad=True)
        checkpoint(lambda x: layer(layer(layer(x))), x, use_reentrant=False).sum().backward()
        assert x.grad is not None


def test_with_no_memory_for_tuning_masked_serves_until_there_is(gpu, no_budget, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    gpu.add("triton", tile=(20, 30))
    with monkeypatch.context() as patch:
        patch.setattr(search, "Trial", full)
        assert served(gpu, FORWARD_ONLY) == PLAIN
        with pytest.raises(torch.OutOfMemoryError):
            served(gpu, FORWARD_ONLY, "triton")
    assert [served(gpu, FORWARD_ONLY) for _ in range(4)] == [PLAIN] * 3 + [["triton.tile"]]


def test_explain_gives_each_backends_times_and_takes_as_long_as_it_needs(gpu):
    gpu.add("triton", first=(20, 90), second=(20, 30), general=(20, 95)).compile_seconds = 5.0
    found = explained()
    for verdict in found:
        assert verdict[:2] == ("triton", "second")
        assert "second took 20 us to launch and 30 us to run" in verdict.reason
        assert verdict.declined["masked"] == "shared took 100 us to launch and 200 us to run"
    assert "not cuda: it is not installed" in str(found)
    assert "fft" not in str(found)


def test_explain_says_when_a_captured_graph_differs(gpu):
    gpu.add("masked", shared=(20, 130))
    gpu.add("triton", lean=(900, 60))
    assert "a captured graph uses triton (lean)" in explained().forward.reason
