"""A pretend GPU with a pretend clock, and backends whose speed and faults a test sets.

CPU tensors stand for the GPU's, so calls go through the public functions and the real tuner.
"""

import dataclasses
import threading
import types

import torch

from sdc_fast import _compat, backends
from sdc_fast._core import memo
from sdc_fast._dispatch import autotune, search, select, timer
from sdc_fast.backends import masked
from sdc_fast.backends.base import Pass

MICROSECOND = 1e-6


class Device:
    """A stream that runs behind the host. It stands in for the parts of `torch.cuda` that tuning uses."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.name, self.multi_processor_count = "Pretend 100", 100
        self.capturing = self.broken = False
        self.timings = 0
        self.backends, self.served = {}, []
        self._tuning = threading.local()

    def add(self, name, **costs):
        self.backends[name] = Backend(self, name, costs)
        return self.backends[name]

    @property
    def tuning(self):
        """Whether this thread is the tuner's."""
        return hasattr(self._tuning, "stream")

    def launch(self, host, device):
        assert not (self.capturing and self.tuning)
        self.now += host
        self.busy_until = max(self.busy_until, self.now) + device

    def synchronize(self):
        assert not self.capturing
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self.now = max(self.now, self.busy_until)

    def event(self, enable_timing):
        event = types.SimpleNamespace(synchronize=self.synchronize)
        event.record = lambda: setattr(event, "time", max(self.now, self.busy_until))
        event.elapsed_time = lambda end: (end.time - event.time) * 1e3
        return event

    def stall(self, cycles):
        self.timings += 1
        self.launch(0, cycles / 2e9)

    def new_process(self):
        """Lose all but what is on disk."""
        autotune.forget()
        self.broken = False

    def install(self, monkeypatch):
        for name, fake in {
            "current_stream": lambda device=None: self,
            "Event": self.event,
            "set_device": lambda device: None,
            "set_stream": lambda stream: setattr(self._tuning, "stream", stream),
            "get_device_properties": lambda device: self,
            "is_current_stream_capturing": lambda: self.capturing,
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(_compat, "stall_stream", self.stall)
        monkeypatch.setattr(timer, "perf_counter", lambda: self.now)
        monkeypatch.setattr(memo, "flags", lambda tensor: _compat.gpu_flags())
        monkeypatch.setattr(select, "TUNED_DEVICE_TYPE", "cpu")
        monkeypatch.setattr(select, "DEVICE_TYPES", {"triton": "cpu", "cuda": "cpu", "fft": "cpu", "cpu": "none"})
        monkeypatch.setattr(search, "MAX_COMPILE_THREADS", 1)  # The clock adds up whatever it is charged.
        absent = types.SimpleNamespace(refusal=lambda problem: "it is not installed")
        monkeypatch.setattr(backends, "load", lambda name: self.backends.get(name, absent))


@dataclasses.dataclass
class Backend:
    """Computes as masked does.

    Attributes:
        costs: For each variant, (host, device) microseconds or a list of those for each pass. The last variant's
            program serves every image size, and the others are compiled for each.
        errors: For a variant, what it raises when it runs.
        spoilers: For a variant, a function of the pass, its result and the levels that returns a wrong result.
    """

    device: Device
    name: str
    costs: dict
    errors: dict = dataclasses.field(default_factory=dict)
    compile_errors: dict = dataclasses.field(default_factory=dict)
    spoilers: dict = dataclasses.field(default_factory=dict)
    compile_seconds: float = 0.0
    version: str = "1"
    compiled: set = dataclasses.field(default_factory=set)
    # The pass, the variant and the radii of each run by the tuner.
    tried: list = dataclasses.field(default_factory=list)

    def refusal(self, problem):
        return None

    def variants(self, problem, which):
        return list(self.costs)

    def any_size_variant(self, problem, which):
        return None if self.name == "fft" else list(self.costs)[-1]

    def compilers(self):
        return self.version

    def programs(self, problem, which, variant):
        sizes = None if variant == self.any_size_variant(problem, which) else problem.input_shape
        return [(variant, which, problem.weight_shape, sizes)]

    def precompile(self, program):
        if program not in self.compiled:
            self.device.launch(self.compile_seconds, 0)
            if program[0] in self.compile_errors:
                raise self.compile_errors[program[0]]
            self.compiled.add(program)

    def plan_forward(self, problem, variant):
        self._load(problem, {Pass.FORWARD: variant})
        run = masked.plan_forward(problem, masked.variants(problem, Pass.FORWARD)[0])

        def forward(x, w, bias, levels, rings):
            self._charge(problem, {Pass.FORWARD: variant}, levels, rings)
            y = run(x, w, bias, levels, rings)
            if y.requires_grad:  # Autograd runs masked's gradients by itself.
                picks = {which: variant for which, t in zip(list(Pass)[1:], (x, w), strict=True) if t.requires_grad}
                y.register_hook(lambda dy: self._charge(problem, picks, levels, rings))
            return self._spoil(variant, Pass.FORWARD, y, levels, rings)

        return forward

    def plan_backward(self, problem, picks, needs):
        due = {Pass(1 + index): picks[index] for index in (0, 1) if needs[index]}
        self._load(problem, due)
        run = masked.plan_backward(problem, (masked.variants(problem, Pass.FORWARD)[0],) * 2, needs)

        def backward(dy, x, w, levels, rings):
            self._charge(problem, due, levels, rings)
            results = list(run(dy, x, w, levels, rings))
            for which, variant in due.items():
                results[which - 1] = self._spoil(variant, which, results[which - 1], levels, rings)
            return tuple(results)

        return backward

    def _load(self, problem, picks):
        for which, variant in picks.items():
            for program in () if self.name == "masked" else self.programs(problem, which, variant):
                self.precompile(program)

    def _spoil(self, variant, which, result, levels, rings):
        return self.spoilers[variant](which, result, radii_of(levels, rings)) if variant in self.spoilers else result

    def _charge(self, problem, picks, levels, rings):
        """One call pays the host's time once, however many passes it runs."""
        if self.name == "masked" and problem.dtype == torch.float64:  # The tuner's oracle.
            return
        costs = []
        for which, variant in picks.items():
            if variant in self.errors:
                raise self.errors[variant]
            if self.device.tuning:
                self.tried.append((which, variant, radii_of(levels, rings)))
            else:
                self.device.served.append((which, f"{self.name}.{variant}"))
            cost = self.costs[variant]
            costs.append(cost[which] if isinstance(cost, list) else cost)
        host, device = max((host for host, _ in costs), default=0), sum(device for _, device in costs)
        self.device.launch(host * MICROSECOND, device * MICROSECOND)


def radii_of(levels, rings):
    return (levels.flatten()[:, None] >= rings.values[0].float()).sum(1) - 1
