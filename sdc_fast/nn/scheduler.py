"""`RateScheduler`: moves the layers' rates as training goes on."""

from collections.abc import Mapping

from torch import nn

from sdc_fast.nn.convert import drawing_layers
from sdc_fast.nn.sdconv import check_factor
from sdc_fast.schedules import Schedule

STATE_VERSION = 1


class RateScheduler:
    """Keep each layer's ``current_rate`` at ``layer.rate * schedule(step)``, starting now with step 0.

    Args:
        schedule: A function from the number of `step` calls so far to a factor; see `sdc_fast.schedules`.

    Example:
        >>> layer = sdc_fast.SDConv2d(8, 8, 3, rate=0.2)
        >>> scheduler = RateScheduler(layer, sdc_fast.schedules.linear(4))
        >>> scheduler.step()
        >>> layer.rate, layer.current_rate
        (0.2, 0.05)
    """

    def __init__(self, model: nn.Module, schedule: Schedule) -> None:
        if not drawing_layers(model):
            raise ValueError("model has no SDConv2d layer: call sdc_fast.convert(model) first")
        if not callable(schedule):
            raise TypeError(f"schedule must be a function of the step, such as schedules.linear(n), got {schedule!r}")
        self.model, self.schedule = model, schedule
        self._go_to(0)

    def step(self) -> None:
        """Advance by one step."""
        self._go_to(self._step + 1)

    def state_dict(self) -> dict[str, int]:
        """Return the position in the schedule, as plain data."""
        return {"version": STATE_VERSION, "step": self._step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Return to a saved position, and set the layers' rates for it."""
        step = state.get("step")
        if state.get("version") != STATE_VERSION or not isinstance(step, int) or step < 0:
            raise ValueError(f"state must come from RateScheduler.state_dict, version {STATE_VERSION}, got {state!r}")
        self._go_to(step)

    def _go_to(self, step: int) -> None:
        layers = drawing_layers(self.model)  # Layers may have been converted or reverted since the last step.
        factor = check_factor(max((layer.rate for layer in layers), default=0.0), float(self.schedule(step)))
        for layer in layers:
            layer._set_factor(factor)
        self._step = step
