"""Measuring one case: check every implementation's results, time them in turns, and describe what ran."""

import copy
import functools
import gc
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from benchmarks.cases.implementations import implementations
from benchmarks.cases.layers import Results
from benchmarks.cases.suites import MIN_ROUNDS, SURFACE_ROWS, Case
from benchmarks.cases.workloads import ROWS, Layer
from benchmarks.results import Record
from benchmarks.run import machine, programs
from benchmarks.run.memory import peak_bytes
from benchmarks.run.timing import Step, Timing, estimate, in_turns, keep_pages
from benchmarks.run.trace import PASSES, Trace, watch
from sdc_fast._dispatch import autotune, select
from sdc_fast.rings import drop_probabilities, outer_ring, tap_rings

# The largest difference from the baseline over its largest value. Both round, and the baseline's long sums are the
# less exact. Dropping or keeping one wrong ring gives about 0.5.
TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
# In float32 `cudnn.benchmark` may pick a large Winograd tile or an FFT. The tuner holds our kernels to their own limit.
CUDNN_TOLERANCE = 5e-3
# A way in PyTorch that first takes this many times as long as another cannot be the baseline, and is timed no more.
OUTCLASSED = 2.0
# How the tuner begins a warning that it works round a fault. Here that is a failure.
FAULT_WARNING = "sdc_fast "


def check(name: str, found: Results, expected: Results, precision: str) -> None:
    """Raise unless an implementation computed what the baseline did."""
    tolerance = TOLERANCES[precision.removeprefix("autocast-")]
    for what, truth in expected.items():
        if truth.is_cuda and precision == "float32":
            tolerance = CUDNN_TOLERANCE
        if found[what].shape != truth.shape:
            raise AssertionError(f"{name}: the {what} has shape {tuple(found[what].shape)}, not {tuple(truth.shape)}")
        error, largest = (found[what] - truth).abs().max().item(), truth.abs().max().item()
        if not error <= tolerance * largest:
            raise AssertionError(f"{name}: the {what} is off by {error:.3g}, with values up to {largest:.3g}")


def work(case: Case) -> dict[str, float]:
    """Count a layer's step: operations on live taps, the least bytes moved, and the gain from skipping alone."""
    shape = case.shape
    if not isinstance(shape, Layer):
        return {}
    taps = sum(size**shape.rank for size in shape.kernels) / len(shape.kernels)
    live = taps  # timm's MixConv skips as much as ours.
    if len(shape.kernels) == 1 and case.masks:
        drops = drop_probabilities(case.rate, outer_ring(shape.kernel))
        live = sum(1 - drops[ring] for ring in tap_rings(shape.kernels * shape.rank).flatten().tolist())
    connections, outputs = shape.filters * shape.channels // shape.groups, shape.out_size**shape.rank
    maps = case.batch * (shape.channels * shape.size**shape.rank + shape.filters * outputs)
    passes = len(PASSES) if case.gradients else 1
    return {
        "flops": 2 * passes * live * connections * case.batch * outputs,
        "bytes": passes * (maps + taps * connections) * getattr(torch, case.precision, torch.float32).itemsize,
        "ceiling": taps / live,
    }


def measure(case: Case, device: torch.device, seconds: float, then: Callable[[Step], object] | None = None) -> Record:
    """Return the case's metrics. ``then`` is handed our faster step, under the case's flags.

    A fault that leaves `auto` and the first baseline working is listed under ``errors``. Any other is raised.
    """
    keep_pages()
    if case.mode == "compiled":
        torch.compiler.reset()
    if device.type == "cuda":  # Free the last case's graphs and their memory pools.
        gc.collect()
        torch.cuda.empty_cache()
        autotune.forget()  # Earlier cases must not use up this one's time for tuning.
    with (
        machine.configured(case.precision, case.threads),
        # The implementations share their `forward`, and each is one more compilation of it.
        torch._dynamo.config.patch(recompile_limit=64),
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.filterwarnings("always", FAULT_WARNING)
        comparison = _Comparison(case, device)
        metrics = comparison.run(seconds)
        if then:
            then(comparison.best("ours").step)
    metrics["errors"] += [text for warning in warned if (text := str(warning.message)).startswith(FAULT_WARNING)]
    return metrics


@dataclass
class _Candidate:
    role: str
    name: str
    layout: str
    module: nn.Module
    step: Step
    seconds: float
    metrics: Record

    def __str__(self) -> str:
        return f"{self.role} {self.name} {self.layout}"


class _Comparison:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.ways = case, device, implementations(case, device)
        self.is_layer = isinstance(case.shape, Layer)
        # The problem in each layout, if backends are also to be timed by name.
        named = case.layouts if self.is_layer and case.row not in SURFACE_ROWS else ()
        self.problems = {layout: problem for layout in named for problem, _ in programs.problems(self.ways, layout)}
        self.candidates: list[_Candidate] = []
        self.expected: Results = {}
        self.declined: dict[str, str] = {}
        self.errors: list[str] = []

    def run(self, seconds: float) -> Record:
        case = self.case
        for layout in case.layouts:
            usual, *others = self.ways.baseline_names(layout)
            self._add("baseline", usual, layout, self.ways.baseline)
            for name in others:
                self._try_to_add("baseline", name, layout, self.ways.baseline)
            self._add("ours", "auto", layout, self.ways.ours)
        if case.row in ROWS:
            self._add_context()
        self._add_kernels()
        self.expected = {}
        self._time(seconds)
        best = [self.best("ours"), self.best("baseline")]
        if case.mode == "eager" and (case.row in ROWS or case.row == "memory"):
            for candidate in best:
                candidate.metrics["peak_bytes"] = peak_bytes(candidate.step, self.device)
        if case.mode == "eager" and case.row in ROWS and self.is_layer and case.gradients:
            self._time_passes(best, seconds / 4)
        sides = [{"role": c.role, "name": c.name, "layout": c.layout, **c.metrics} for c in self.candidates]
        if case.row in ROWS and not case.training and (self.device.type, case.precision) == ("cpu", "float32"):
            sides.append(self._time_onnx_runtime(seconds / 6))
        return {"sides": sides, "declined": self.declined, "errors": self.errors, **work(case)}

    def best(self, role: str, layout: str | None = None) -> _Candidate:
        found = (each for each in self.candidates if each.role == role and layout in (None, each.layout))
        return min(found, key=lambda candidate: candidate.seconds)

    def _add(self, role: str, name: str, layout: str, build: Callable[[str, str], nn.Module]) -> None:
        module = build(name, layout)
        callee = torch.compile(module, fullgraph=True, dynamic=False) if self.case.mode == "compiled" else module
        step, trace = self._warm(self.ways.step(callee, layout), watched=role == "ours")
        results = self.ways.results(module, step, layout)
        if role in ("baseline", "ours", "kernel"):  # The others compute something else.
            self.expected = self.expected or results
            check(f"{role} {name} {layout}", results, self.expected, self.case.precision)
        metrics = {"backends": trace} if role == "ours" else {}
        self.candidates.append(_Candidate(role, name, layout, module, step, estimate(step), metrics))

    def _try_to_add(self, role: str, name: str, layout: str, build: Callable[[str, str], nn.Module]) -> None:
        try:
            self._add(role, name, layout, build)
        except Exception as error:
            self.errors.append(f"{name} in {layout}: {error!r}\n{traceback.format_exc()}")

    def _warm(self, step: Callable[[], Any], watched: bool) -> tuple[Callable[[], Any], Trace]:
        """Compile or capture the step and, if ``watched``, see which backends run in it."""
        watching: Any = watch(self.ways.layer_counts()) if watched else nullcontext({})
        if self.case.mode == "graph":
            return _captured(step, watching, *self._graph_memory)
        if self.case.mode == "compiled" or watched:
            step()
        with watching as trace:
            if watched:
                step()
        return step, trace

    @functools.cached_property
    def _graph_memory(self) -> tuple[torch.cuda.Stream, Any]:
        """One stream and pool for all graphs, which replay in turns: a small card has no room for one each."""
        return torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def _add_context(self) -> None:
        """Add torch's plain convolution, the baseline a second time, and our layer at the row's other rate."""
        case, baseline, other_rate = self.case, self.best("baseline"), ROWS[self.case.row].other_rate
        if self.is_layer and all(candidate.name != "plain" for candidate in self.candidates):
            usual = min((c for c in self.candidates if c.name in ("mask", "rings")), key=lambda c: c.seconds)
            self._add("plain", "plain", usual.layout, self.ways.baseline)
        self.candidates.append(replace(baseline, role="control", metrics={}))
        if other_rate is not None:
            other = copy.copy(self.ways)
            other.case = replace(case, rate=other_rate)
            self._add("usual rate", "auto", self.best("ours").layout, other.ours)

    def _add_kernels(self) -> None:
        """Add each named backend: on a GPU for every layer, and on a CPU where `auto` left a layer to torch."""
        for layout, problem in self.problems.items():
            masked = any("masked" in counts for counts in self.best("ours", layout).metrics["backends"].values())
            declined = select.declined(problem)
            for name, device_type in select.DEVICE_TYPES.items():
                if device_type != self.device.type or (device_type == "cpu" and not masked):
                    continue
                if name in declined:
                    self.declined[name] = declined[name]
                else:
                    self._try_to_add("kernel", name, layout, self.ways.ours)

    def _time(self, seconds: float) -> None:
        def outclassed(candidate: _Candidate) -> bool:
            limit = OUTCLASSED * self.best("baseline", candidate.layout).seconds
            return candidate.role in ("baseline", "plain") and candidate.seconds > limit

        timed = {str(candidate): candidate for candidate in self.candidates if not outclassed(candidate)}
        steps, estimates = ({key: getattr(each, name) for key, each in timed.items()} for name in ("step", "seconds"))
        timings = in_turns(steps, seconds, MIN_ROUNDS, estimates)
        for each in self.candidates:
            timing = timings.get(str(each)) or Timing(each.seconds, each.seconds, each.seconds, 1)
            each.seconds = timing.median
            each.metrics |= timing._asdict()

    def _time_passes(self, candidates: list[_Candidate], seconds: float) -> None:
        passes = {str(each): self.ways.passes(each.module, each.layout) for each in candidates}
        steps = {f"{key} {name}": passes[key][name] for name in PASSES for key in passes}
        timings = in_turns(steps, seconds, MIN_ROUNDS)
        for each in candidates:
            each.metrics["passes"] = {name: timings[f"{each} {name}"]._asdict() for name in PASSES}

    def _time_onnx_runtime(self, seconds: float) -> Record:
        """Time it after the others and not in turns with them: each library's idle threads spin, and slow the other."""
        step, expected = self.ways.onnx_runtime()
        check("ONNX Runtime", {"output": torch.from_numpy(step()[0])}, {"output": expected}, "tf32")
        timing = in_turns({"peer": step}, seconds, 2 * MIN_ROUNDS)["peer"]
        return {"role": "peer", "name": "onnxruntime", "layout": "NCHW", **timing._asdict()}


def _captured(
    step: Callable[[], Any], watching: AbstractContextManager[Trace], stream: torch.cuda.Stream, pool: Any
) -> tuple[Callable[[], Any], Trace]:
    """Record the step as a CUDA graph, after the tuning and first allocations that capture forbids."""
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with watching as trace, torch.cuda.graph(graph, pool, stream):
        results = step()

    def replay(owner: object = step) -> Any:  # The step holds tensors that the graph reads, such as the optimizer's.
        graph.replay()
        return results

    return replay, trace
