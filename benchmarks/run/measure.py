"""Measuring one case: check every side's results, time the sides in turns, and describe what ran."""

import gc
import math
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.cases.implementations import LAYOUTS, Results, Side, Sides, baseline_names
from benchmarks.cases.suites import MIN_ROUNDS, SURFACE_ROWS, Case
from benchmarks.cases.workloads import ROWS, Layer
from benchmarks.results import Record
from benchmarks.run import machine
from benchmarks.run.memory import peak_bytes
from benchmarks.run.timing import Turns, in_turns, time_once
from benchmarks.run.trace import PASSES
from sdc_fast.rings import drop_probabilities, outer_ring, tap_rings

# The largest difference from the baseline over its largest value. Both sides round, and the baseline's long sums
# are the less exact. Dropping or keeping one wrong ring gives about 0.5.
TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
USUAL_RATE = 0.1
KERNELS = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}

# Runs the rounds, given the turns, their number, and the name of our side.
Driver = Callable[[Turns, int, str], None]


def check(name: str, found: Results, expected: Results, precision: str) -> None:
    """Raise unless a side computed what the baseline did."""
    tolerance = TOLERANCES[precision.removeprefix("autocast-")]
    for what, truth in expected.items():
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
    taps = sum(size**2 for size in shape.kernels) / len(shape.kernels)
    live = taps  # timm's MixConv skips as much as ours.
    if len(shape.kernels) == 1 and case.training:
        drops = drop_probabilities(case.rate, outer_ring(shape.kernel))
        live = sum(1 - drops[ring] for ring in tap_rings(shape.kernels * 2).flatten().tolist())
    connections = shape.filters * shape.channels // shape.groups
    maps = case.batch * (shape.channels * shape.size**2 + shape.filters * shape.out_size**2)
    passes = len(PASSES) if case.gradients else 1
    return {
        "flops": 2 * passes * live * connections * case.batch * shape.out_size**2,
        "bytes": passes * (maps + taps * connections) * getattr(torch, case.precision, torch.float32).itemsize,
        "ceiling": taps / live,
    }


def measure(case: Case, device: torch.device, seconds: float, drive: Driver) -> Record:
    """Return the case's figures. A fault in a named kernel is listed under ``errors``; any other is raised."""
    if case.mode == "compiled":
        torch.compiler.reset()
    if device.type == "cuda":  # Free the last case's graphs and their memory pools.
        gc.collect()
        torch.cuda.empty_cache()
    # The sides share their `forward`, and each is one more compilation of it.
    with machine.configured(case.precision, case.threads), torch._dynamo.config.patch(recompile_limit=64):
        return _Contest(case, device).run(seconds, drive)


class _Contest:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.builder = case, device, Sides(case, device)
        self.is_layer = isinstance(case.shape, Layer)
        self.sides: dict[str, Side] = {}
        self.figures: dict[str, dict[str, Any]] = {}
        self.estimates: dict[str, float] = {}
        self.expected: Results = {}
        self.declined: dict[str, str] = {}
        self.errors: list[str] = []

    def run(self, seconds: float, drive: Driver) -> Record:
        case = self.case
        for layout in LAYOUTS:
            for name in baseline_names(case):
                self._enter("baseline", name, layout)
            self._enter("ours", "auto", layout)
        if case.row in ROWS:
            self._enter_context()
        if case.row not in SURFACE_ROWS:
            self._enter_kernels()
        self.expected = {}
        turns = Turns({key: side.step for key, side in self.sides.items()}, self.estimates)
        drive(turns, turns.rounds_within(seconds, MIN_ROUNDS), self._best("ours"))
        for key, timing in turns.timings().items():
            self.figures[key] |= timing._asdict()
            self.estimates[key] = timing.median
        best = [self._best("ours"), self._best("baseline")]
        if case.mode == "eager" and (case.row in ROWS or case.row == "memory"):
            for key in best:
                self.figures[key]["peak_bytes"] = peak_bytes(self.sides[key].step, self.device)
        if case.mode == "eager" and case.row in ROWS and self.is_layer:
            self._time_passes(best, seconds / 4)
        return {"sides": list(self.figures.values()), "declined": self.declined, "errors": self.errors, **work(case)}

    def _enter(self, role: str, name: str, layout: str, rate: float | None = None) -> None:
        key, side = f"{role} {name} {layout}", self.builder.build(name, layout, rate)
        if role in ("baseline", "ours", "kernel"):  # The others compute something else.
            self.expected = self.expected or side.results
            check(key, side.results, self.expected, self.case.precision)
        side.results = {}
        estimate = time_once(side.step)
        if estimate < 0.05:
            estimate = min(estimate, time_once(side.step), time_once(side.step))
        self.sides[key], self.estimates[key] = side, estimate
        self.figures[key] = {"role": role, "name": name, "layout": layout}
        if role == "ours":
            self.figures[key]["backends"] = side.routes

    def _enter_context(self) -> None:
        """Add the plain convolution, the baseline a second time, and our layer at the usual rate."""
        baseline = self._best("baseline")
        if self.is_layer or self.case.mode != "compiled":
            self._enter("plain", "plain", self.figures[baseline]["layout"])
        self.sides["control"], self.estimates["control"] = self.sides[baseline], self.estimates[baseline]
        self.figures["control"] = {**self.figures[baseline], "role": "control"}
        if self.case.rate != USUAL_RATE and self.case.mode == "eager":
            self._enter("usual rate", "auto", self.figures[self._best("ours")]["layout"], USUAL_RATE)

    def _enter_kernels(self) -> None:
        """Add each named kernel: on a GPU for every layer, and elsewhere where `auto` went through masks."""
        for layout in LAYOUTS:
            key = f"ours auto {layout}"
            masked = any("masked" in counts for counts in self.figures[key]["backends"].values())
            if self.device.type == "cuda":
                wanted = self.is_layer
            else:
                wanted = masked and (self.is_layer or key == self._best("ours"))
            for name in KERNELS[self.device.type] if wanted else ():
                try:
                    self._enter("kernel", name, layout)
                except Exception as error:
                    _, refused, reason = str(error).partition("cannot run this convolution: ")
                    if refused:
                        self.declined[name] = reason
                    else:
                        self.errors.append(f"{name} in {layout}: {error!r}")

    def _best(self, role: str) -> str:
        return min(self.figures, key=lambda key: self.estimates[key] if self.figures[key]["role"] == role else math.inf)

    def _time_passes(self, keys: list[str], seconds: float) -> None:
        passes = {key: self.builder.passes(self.sides[key], self.figures[key]["layout"]) for key in keys}
        timings = in_turns({f"{key} {name}": passes[key][name] for name in PASSES for key in keys}, seconds, MIN_ROUNDS)
        for key in keys:
            self.figures[key]["passes"] = {name: timings[f"{key} {name}"]._asdict() for name in PASSES}
