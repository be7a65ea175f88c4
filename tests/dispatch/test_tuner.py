"""The choice on a GPU, driven by a pretend clock."""

import threading
import time

import pytest
import torch
from sdc_fast.backends.tuner import Call, Tuner, _sources

from sdc_fast.backends import auto, explanation, registry, select, stopwatch
from sdc_fast.backends import tuner as tuning
from tests import harness
from tests.dispatch import fakes
from tests.harness import Case

CASE = Case(filters=40, radius=1, scale=True)
TENSORS = harness.operands(CASE)
CUDA = torch.device("cuda", 0)


class Bench:
    """Pretend backends, and one problem on CPU tensors for them to compete on."""

    def __init__(self, card):
        self.card, self.backends = card, {}
        self.problem = harness.problem_of(CASE)

    def add(self, name, **costs):
        self.backends[name] = fakes.Backend(self.card, **costs)
        return self.backends[name]

    def tuner(self):
        """A new one knows only what a new process would."""
        return Tuner(self.problem, list(self.backends))

    def step(self, tuner, needs=(True, True, True)):
        x, w, radius, bias, scale, dy = TENSORS
        y = tuner.forward(self.problem, x, w, radius, bias, scale)
        return y, *tuner.backward(self.problem, dy, x, w, radius, scale, needs)

    def ran(self, tuner, needs=(True, True, True)):
        """Run a step, and list every pass that any backend ran in it."""
        before = {name: len(backend.calls) for name, backend in self.backends.items()}
        self.step(tuner, needs)
        calls = [(*call, name) for name, backend in self.backends.items() for call in backend.calls[before[name] :]]
        return [f"{name}.{variant}" for _, variant, name in sorted(calls)]

    def settled(self, needs=(True, True, True)):
        tuner = self.tuner()
        self.step(tuner, needs)
        return self.ran(tuner, needs)

    def timed_anew(self, tuner):
        before = self.card.synchronizations
        self.step(tuner)
        return self.card.synchronizations > before


@pytest.fixture
def bench(monkeypatch, tmp_path):
    bench = Bench(fakes.Card())
    bench.card.install(monkeypatch)
    monkeypatch.setattr(registry, "load", bench.backends.__getitem__)
    monkeypatch.setenv("SDC_FAST_CACHE", str(tmp_path / "store"))
    bench.add("masked", shared=(100, 200))
    yield bench
    select.cache_clear()
    tuning._prompt_shapes.cache_clear()


def test_each_pass_goes_to_its_fastest_variant_and_the_first_call_is_right(bench):
    bench.add("triton", wide=[(20, 300), (20, 90), (20, 900)], narrow=[(20, 400), (20, 50), (20, 900)])
    bench.add("cuda", only=[(10, 250), (10, 80), (10, 60)])
    tuner = bench.tuner()
    harness.assert_results(CASE, bench.step(tuner), harness.expected(CASE, TENSORS))
    assert bench.ran(tuner) == ["masked.shared", "triton.narrow", "cuda.only"]
    assert not bench.timed_anew(tuner)


def test_masked_wins_where_it_is_faster(bench):
    bench.add("triton", slow=(20, 230))
    assert bench.settled() == ["masked.shared"] * 3


def test_the_hosts_time_counts_in_eager_mode_and_not_in_a_graph(bench):
    bench.add("masked", shared=(150, 10))
    bench.add("triton", tile=(20, 30))
    tuner = bench.tuner()
    bench.step(tuner)
    assert bench.ran(tuner) == ["triton.tile"] * 3
    bench.card.capturing = True
    assert bench.ran(tuner) == ["masked.shared"] * 3


def test_among_variants_that_wait_for_the_host_the_one_that_frees_the_device_wins(bench):
    bench.add("triton", heavy=(40, 15), light=(41, 5))
    assert bench.settled() == ["triton.light"] * 3


def test_one_backend_for_both_gradients_can_beat_the_best_of_each(bench):
    bench.add("masked", shared=[(100, 10), (100, 10), (100, 10)])
    bench.add("triton", tile=[(500, 10), (60, 10), (500, 10)])
    assert bench.settled((True, False, False))[1:] == ["triton.tile"]
    assert bench.settled()[1:] == ["masked.shared"] * 2


@pytest.mark.parametrize("needs", [(True, False, False), (False, True, True), (False, False, True)], ids=str)
def test_gradients_that_are_not_needed_are_not_tuned(bench, needs):
    triton = bench.add("triton", tile=(20, 30))
    results = bench.step(bench.tuner(), needs)
    harness.assert_results(CASE, results, harness.expected(CASE.but(needs=needs), TENSORS))
    assert {which for which, _ in triton.calls} == {0, *(1 + index for index in (0, 1) if needs[index])}


def test_a_layer_is_tuned_at_its_rate_with_the_global_generator_untouched(bench):
    bench.problem = bench.problem._replace(tuning_rate=0.9, radius_offset=1)
    triton = bench.add("triton", tile=(20, 30))
    state = torch.get_rng_state()
    bench.step(bench.tuner())
    assert torch.equal(state, torch.get_rng_state())
    trials = [radius for radius in triton.radii if radius is not TENSORS.radius]
    assert len(trials) == len(triton.radii) - 2
    assert all(set(radius.tolist()) == {0, 1, 2} and (radius < 2).sum() > 30 for radius in trials)


def test_with_no_rate_the_calls_own_radii_are_timed(bench):
    triton = bench.add("triton", tile=(20, 30))
    bench.step(bench.tuner())
    assert all(radius is TENSORS.radius for radius in triton.radii)


def test_the_next_process_times_nothing_and_touches_no_loser(bench):
    bench.add("triton", slow=(20, 90), fast=(20, 30))
    bench.step(bench.tuner())
    before = bench.card.synchronizations
    assert set(bench.ran(bench.tuner())) == {"triton.fast"}
    assert bench.card.synchronizations == before


@pytest.mark.parametrize("change", ["card", "shape", "rate", "variants", "damage", "source", "benchmark"])
def test_a_stored_choice_is_not_used_after_a_change(bench, change, tmp_path, monkeypatch):
    triton = bench.add("triton", tile=(20, 30))
    bench.step(bench.tuner())
    if change == "card":
        bench.card.name = "Pretend 200"
    elif change == "shape":
        bench.problem = bench.problem._replace(channels_last=True)
    elif change == "rate":
        bench.problem = bench.problem._replace(tuning_rate=0.5)
    elif change == "variants":
        triton.costs["new"] = (20, 25)
    elif change == "source":
        monkeypatch.setattr("sdc_fast.backends.tuner._source_digest", lambda: "edited")
    elif change == "benchmark":
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", not torch.backends.cudnn.benchmark)
    else:
        for entry in tmp_path.rglob("*.entry"):
            entry.write_bytes(entry.read_bytes()[:-1])
    assert bench.timed_anew(bench.tuner())
    assert not bench.timed_anew(bench.tuner())


def test_the_sources_that_key_a_choice_include_every_gpu_kernel():
    kinds = {(path.parts[-3], path.suffix) for path in _sources() if path.parent.name == "kernels"}
    assert {("triton", ".py"), ("cuda", ".cu")} <= kinds


def test_a_layer_and_a_plain_call_at_its_rate_share_a_stored_choice(bench):
    bench.problem = bench.problem._replace(tuning_rate=0.5, radius_offset=1)
    assert bench.timed_anew(bench.tuner())
    bench.problem = bench.problem._replace(radius_offset=0)
    assert not bench.timed_anew(bench.tuner())


def test_tf32_has_a_choice_of_its_own(bench):
    tuner, timed = bench.tuner(), []
    for tf32 in (True, False, True, False):
        with harness.precision(tf32):
            timed.append(bench.timed_anew(tuner))
    assert timed == [True, True, False, False]


def test_an_unwritable_cache_costs_only_a_tuning_in_each_process(bench, tmp_path):
    (tmp_path / "store").write_text("not a folder")
    bench.add("triton", tile=(20, 30))
    assert bench.settled() == ["triton.tile"] * 3
    assert bench.timed_anew(bench.tuner())


def test_a_stored_choice_that_no_longer_runs_is_replaced(bench):
    triton = bench.add("triton", slow=(20, 90), fast=(20, 30))
    bench.step(bench.tuner())
    triton.costs["fast"] = RuntimeError("ptxas is gone")
    assert bench.settled() == ["triton.slow"] * 3


@pytest.fixture(params=["algorithms", "cudnn"])
def determinism(request, monkeypatch):
    """A function that switches determinism on, in one of its two ways."""
    if request.param == "cudnn":
        yield lambda: monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    else:
        yield lambda: torch.use_deterministic_algorithms(True)
        torch.use_deterministic_algorithms(False)


def test_determinism_follows_the_rule_whatever_was_timed(bench, determinism):
    bench.add("triton", tile=(20, 30))
    tuner = bench.tuner()
    bench.step(tuner)
    determinism()
    assert not bench.timed_anew(tuner)
    assert bench.ran(tuner) == bench.settled() == ["masked.shared"] * 3


def test_the_rule_passes_over_a_broken_variant_but_not_over_a_full_card(bench, determinism):
    del bench.backends["masked"]
    triton = bench.add("triton", broken=RuntimeError("no compiler"), slow=(20, 90), fast=(20, 30))
    determinism()
    assert bench.settled() == ["triton.slow"] * 3
    triton.costs["broken"] = torch.OutOfMemoryError("full")
    with pytest.raises(torch.OutOfMemoryError):
        bench.step(bench.tuner())


def test_capture_tries_nothing_and_uses_the_stored_choice_or_the_rule(bench):
    bench.add("triton", tile=(20, 30))
    tuner = bench.tuner()
    bench.card.capturing = True
    assert bench.ran(tuner) == ["masked.shared"] * 3
    bench.card.capturing = False
    assert bench.timed_anew(tuner)
    bench.card.capturing = True
    assert bench.ran(bench.tuner()) == ["triton.tile"] * 3


def test_a_first_step_keeps_to_ten_seconds_and_tries_every_backend(bench):
    many = {f"tile{index}": (20, 100) for index in range(50)}
    backends = [bench.add(name, compile_seconds=0.7, **many) for name in ("triton", "cuda")]
    bench.step(bench.tuner())
    assert bench.card.now < 10
    assert all({which for which, _ in backend.calls} == {0, 1, 2} for backend in backends)
    assert any(variant == "tile1" for _, variant in backends[0].calls)


def test_two_backends_compile_side_by_side_and_neither_is_timed_meanwhile(bench):
    triton, cuda = bench.add("triton", tile=(20, 30)), bench.add("cuda", only=(20, 40))
    both_compiling, loaded, forward = threading.Barrier(2, timeout=5), [], triton.forward

    def load_kernels(problem, which, variant):
        both_compiling.wait()
        time.sleep(0.05)
        loaded.append((which, variant, bench.card.synchronizations))

    def compile_first(*arguments):
        if not triton.calls:
            both_compiling.wait()
        return forward(*arguments)

    cuda.load_kernels, triton.forward = load_kernels, compile_first
    decision = bench.tuner().decide(tuning.FORWARD, lambda: Call(TENSORS.x, TENSORS.w, TENSORS.radius, None))
    assert loaded == [(0, "only", 0)]
    assert decision.eager.for_output == ("triton", "tile")


def use_up_prompt_shapes(bench):
    """Step through one shape more than a layer tunes at once, and say which were timed. The last stays in place."""
    timed = []
    for side in range(tuning.PROMPT_SHAPES + 1):
        bench.problem = bench.problem._replace(in_size=(100 + side, 6))  # The pretend backends do not read it.
        timed.append(bench.timed_anew(bench.tuner()))
    return timed


def test_a_layer_whose_shape_keeps_changing_tunes_only_its_first_shapes_and_those_that_recur(bench, monkeypatch):
    monkeypatch.setattr(tuning, "RECURRING_CALLS", 3)
    bench.add("triton", tile=(20, 30))
    assert use_up_prompt_shapes(bench) == [True] * tuning.PROMPT_SHAPES + [False]
    tuner = bench.tuner()
    assert bench.ran(tuner) == bench.ran(tuner) == ["masked.shared"] * 3
    assert bench.timed_anew(tuner)
    assert bench.ran(tuner) == ["triton.tile"] * 3
    bench.problem = bench.problem._replace(channels_last=True)  # Another layer.
    assert bench.timed_anew(bench.tuner())


def test_explain_and_determinism_do_not_depend_on_the_shapes_that_came_before(bench, monkeypatch):
    bench.add("triton", tile=(20, 30))
    bench.backends["masked"] = bench.backends.pop("masked")  # The rule now prefers triton.
    use_up_prompt_shapes(bench)
    assert {verdict.backend for verdict in explained(bench, monkeypatch)} == {"triton"}
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert bench.settled() == ["triton.tile"] * 3


def test_a_second_thread_waits_for_a_contest_and_takes_its_result(bench, monkeypatch):
    bench.add("triton", tile=(20, 30))
    call, measure, timers = Call(TENSORS.x, TENSORS.w, TENSORS.radius, None), stopwatch.measure, set()
    second = threading.Thread(target=bench.tuner().decide, args=(tuning.FORWARD, lambda: call))

    def interrupted(trial):
        timers.add(threading.current_thread())
        if second.ident is None:
            second.start()
            second.join(0.2)
        return measure(trial)

    monkeypatch.setattr(stopwatch, "measure", interrupted)
    bench.tuner().decide(tuning.FORWARD, lambda: call)
    second.join()
    assert timers == {threading.current_thread()}


def explained(bench, monkeypatch):
    monkeypatch.setattr(explanation, "fixed_plan", lambda name, problem: None)
    monkeypatch.setattr(explanation, "select", lambda name, problem: bench.tuner())
    monkeypatch.setattr(auto, "declined", lambda problem: {"cuda": "no driver", "cpu": "not its device"})
    return explanation.explain_problem("auto", bench.problem, Call(TENSORS.x, TENSORS.w, TENSORS.radius, None))


def test_a_variant_that_fails_is_dropped_and_explained_in_later_processes_too(bench, monkeypatch):
    bench.add("triton", big=RuntimeError("out of shared memory"), small=(20, 30))
    assert bench.settled() == ["triton.small"] * 3
    found = explained(bench, monkeypatch)
    for verdict in found:
        assert (verdict.backend, verdict.variant) == ("triton", "small")
        assert "read from the cache" in verdict.reason
        assert "big failed with RuntimeError: out of shared memory" in verdict.reason
        assert verdict.declined["masked"] == "shared took 100 us to launch and 200 us to run"
    assert "not cuda: no driver" in str(found)


@pytest.mark.parametrize(
    "costs",
    [
        {"tile": RuntimeError("no C compiler")},
        {"tile": torch.OutOfMemoryError("full"), "slow": (20, 900)},
        {"tile": RuntimeError("Triton Error [CUDA]: out of memory"), "slow": (20, 900)},
        {"tile": RuntimeError("the CUDA driver failed with CUDA_ERROR_OUT_OF_MEMORY"), "slow": (20, 900)},
    ],
    ids=["no compiler", "full card", "no room for a Triton kernel", "no room for a CUDA kernel"],
)
def test_a_failure_that_may_pass_is_not_stored(bench, costs):
    triton = bench.add("triton", **costs)
    assert bench.settled() == ["masked.shared"] * 3
    triton.costs["tile"] = (20, 30)
    assert bench.settled() == ["triton.tile"] * 3


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_when_nothing_runs_the_error_gives_the_causes(bench, error):
    bench.add("masked", shared=error("the first cause"))
    bench.add("triton", tile=ValueError("the second cause"))
    with pytest.raises(error, match=r"(?s)the first cause.*the second cause"):
        bench.step(bench.tuner())


def test_on_a_gpu_select_times_only_where_there_is_a_choice(bench):
    triton, cuda = bench.add("triton", wide=(1, 1), narrow=(1, 1)), bench.add("cuda", only=(1, 1))
    problem = bench.problem._replace(device=CUDA)
    assert isinstance(select("auto", problem), Tuner)
    assert isinstance(select("triton", problem), Tuner)
    assert select("cuda", problem) is cuda
    triton.reason = cuda.reason = "not installed"
    assert select("auto", problem._replace(batch=3)) is bench.backends["masked"]
    assert not triton.calls


@pytest.mark.parametrize(
    ("case", "first"),
    [
        (Case(), "masked"),
        (Case(channels=6, groups=6), "masked"),
        (Case(channels=1, kernel=7, padding=3), "masked"),
        (Case(channels=6, groups=6, kernel=7, padding=3), "triton"),
        (Case(per="sample"), "triton"),
    ],
    ids=str,
)
def test_the_order_of_the_rule(bench, case, first):
    bench.add("triton", tile=(1, 1))
    bench.add("cuda", tile=(1, 1)).reason = "no driver"
    names = auto.candidates(harness.problem_of(case, CUDA))
    assert (names[0], sorted(names)) == (first, ["masked", "triton"])
