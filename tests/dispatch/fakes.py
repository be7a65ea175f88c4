"""A pretend GPU with a pretend clock, and backends whose speed a test sets."""

import contextlib
import types

import torch

from sdc_fast.backends import masked
from sdc_fast.backends.base import Pass

MICROSECOND = 1e-6


class Card:
    """A stream that runs behind the host. It stands in for the parts of `torch.cuda` that tuning uses."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.name = "Pretend 100"
        self.capturing = False
        self.synchronizations = 0

    def launch(self, host, device):
        self.now += host
        self.busy_until = max(self.busy_until, self.now) + device

    def synchronize(self):
        assert not self.capturing
        self.synchronizations += 1
        self.now = max(self.now, self.busy_until)

    def event(self, enable_timing):
        event = types.SimpleNamespace(synchronize=self.synchronize)
        event.record = lambda: setattr(event, "time", max(self.now, self.busy_until))
        event.elapsed_time = lambda end: (end.time - event.time) * 1e3
        return event

    def install(self, monkeypatch):
        for name, fake in {
            "current_stream": lambda: self,
            "Event": self.event,
            "_sleep": lambda cycles: self.launch(0, cycles / 2e9),
            "device": lambda device: contextlib.nullcontext(),
            "get_device_name": lambda device: self.name,
            "is_current_stream_capturing": lambda: self.capturing,
        }.items():
            assert hasattr(torch.cuda, name)
            monkeypatch.setattr(torch.cuda, name, fake)
        for module in ("stopwatch", "contest"):
            monkeypatch.setattr(f"sdc_fast.backends.{module}.perf_counter", lambda: self.now)


class Backend:
    """Computes as masked does. A cost is (host, device) microseconds, a list of three of those, or an exception."""

    def __init__(self, card, compile_seconds=0.0, **costs):
        self.card, self.compile_seconds, self.costs = card, compile_seconds, costs
        self.reason = None
        self.calls, self.radii = [], []

    def refusal(self, problem):
        return self.reason

    def variants(self, problem, which):
        return list(self.costs)

    def _charge(self, picks, radius):
        """One call pays the host's time once, however many passes it runs."""
        costs = []
        for which, variant in picks.items():
            variant = variant or next(iter(self.costs))
            cost = self.costs[variant]
            if isinstance(cost, Exception):
                raise cost
            if (which, variant) not in self.calls:
                self.card.launch(self.compile_seconds, 0)
            self.calls.append((which, variant))
            costs.append(cost[which] if isinstance(cost, list) else cost)
        self.radii.append(radius)
        host, device = max((host for host, _ in costs), default=0), sum(device for _, device in costs)
        self.card.launch(host * MICROSECOND, device * MICROSECOND)

    def forward(self, problem, x, w, radius, bias, scale, variant=None):
        self._charge({Pass.FORWARD: variant}, radius)
        return masked.forward(problem, x, w, radius, bias, scale)

    def backward(self, problem, dy, x, w, radius, scale, needs, picks=(None, None)):
        self._charge({Pass(1 + index): picks[index] for index in (0, 1) if needs[index]}, radius)
        return masked.backward(problem, dy, x, w, radius, scale, needs)
