"""`RateScheduler`: moves the layers' rates as training goes on."""

from collections.abc import Iterable, Mapping

from torch import nn

from sdc_fast._core.checks import integer
from sdc_fast.nn.base import check_model
from sdc_fast.nn.state import check_factor, drawing_states, set_factor
from sdc_fast.schedules import Schedule, check_schedule

STATE_VERSION = 1


class RateScheduler:
    """Keep each layer's ``current_rate`` at ``layer.rate * schedule(step)``, starting now with step 0.

    Args:
        model: A model, or a list of them, such as a network and its EMA copy.
        schedule: A function from the step to a factor; see `sdc_fast.schedules`.

    Example:
        >>> layer = sdc_fast.SDConv2d(8, 8, 3, rate=0.2)
        >>> scheduler = RateScheduler(layer, sdc_fast.schedules.linear(4))
        >>> scheduler.step()
        >>> layer.rate, layer.current_rate
        (0.2, 0.05)
    """

    def __init__(self, model: nn.Module | Iterable[nn.Module], schedule: Schedule) -> None:
        self.model = model if isinstance(model, nn.Module) or not isinstance(model, Iterable) else list(model)
        if not drawing_states(map(check_model, self._models())):
            raise ValueError("model has no layer that draws: call sdc_fast.convert(model) first")
        self.schedule = check_schedule(schedule)
        self._go_to(0)

    def step(self, t: int | None = None) -> None:
        """Advance by one step, or go to step ``t``, which suits a trainer that counts the steps itself."""
        if t is not None and integer("t", t) < 0:
            raise ValueError(f"t must be at least 0, got {t!r}")
        self._go_to(self._step + 1 if t is None else int(t))

    def state_dict(self) -> dict[str, int]:
        """Return the position in the schedule, as plain data."""
        return {"version": STATE_VERSION, "step": self._step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Return to a saved position, and set the layers' rates for it."""
        step = state.get("step")
        if state.get("version") != STATE_VERSION or not isinstance(step, int) or step < 0:
            raise ValueError(f"state must come from RateScheduler.state_dict, version {STATE_VERSION}, got {state!r}")
        self._go_to(step)

    def _models(self) -> list[nn.Module]:
        return self.model if isinstance(self.model, list) else [self.model]

    def _go_to(self, step: int) -> None:
        states = drawing_states(self._models())  # Layers may have been converted or reverted since the last step.
        highest = max([state.rate for state in states], default=0.0)
        set_factor(states, check_factor(highest, float(self.schedule(step))))
        self._step = step
