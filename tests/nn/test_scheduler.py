import copy
import json
import math
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sdc_fast import RateScheduler, SDConv2d, convert, revert, schedules
from sdc_fast.nn import state
from tests.nn.models import assert_same, images, on_cpu_backends, oracle, plain_model, small_model, step


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (schedules.linear(4), {0: 0, 1: 0.25, 4: 1, 400: 1}),
        (schedules.piecewise([8, 2, 4, 4]), {0: 0, 1: 0, 2: 0.25, 4: 0.75, 7: 0.75, 8: 1, 99: 1}),
        (schedules.exponential(20), {0: 0, 2: 1 - 1 / math.e, 20: 1 - math.exp(-10), 10**9: 1}),
        (schedules.cool_down(schedules.linear(80), 100), {0: 0, 40: 0.5, 94: 1, 95: 0, 100: 0, 500: 0}),
        (schedules.cool_down(schedules.linear(2), 10, share=0.7), {1: 0.5, 2: 1, 3: 0}),
        (schedules.cool_down(schedules.linear(2), 10, share=0), {9: 1, 10: 0}),
    ],
)
def test_schedules(schedule, values):
    restored = pickle.loads(pickle.dumps(schedule))
    assert {at: restored(at) for at in values} == pytest.approx(values)


@pytest.mark.parametrize("value", [-1, math.nan, math.inf])
def test_bad_schedules_are_named(value):
    for make in (schedules.linear, schedules.exponential):
        for steps in (0, value):
            with pytest.raises(ValueError, match="steps"):
                make(steps)
    for milestones in ([], [1, value]):
        with pytest.raises(ValueError, match="milestones"):
            schedules.piecewise(milestones)
    with pytest.raises(ValueError, match="steps"):
        schedules.cool_down(schedules.linear(4), value)
    with pytest.raises(ValueError, match="share"):
        schedules.cool_down(schedules.linear(4), 4, value)
    with pytest.raises(TypeError, match="schedule"):
        schedules.cool_down(100, 4)


def test_the_factor_scales_each_layers_own_rate(backend, device):
    model, x = small_model(backend, 0.8).to(device), images(device=device)
    scheduler = RateScheduler(model, schedules.linear(2))
    model[4].rate = 0.4
    for factor in (0, 0.5, 1, 1):
        assert [(layer.rate, layer.current_rate) for layer in model[2:5:2]] == [(r, r * factor) for r in (0.8, 0.4)]
        assert_same(step(model, x), step(oracle(model), x))
        scheduler.step()


def test_layers_may_be_converted_and_reverted_between_steps():
    model = small_model()
    scheduler = RateScheduler(model, schedules.linear(4))
    convert(model, 0.2, include="0")
    scheduler.step()
    assert model[0].current_rate == 0.05
    revert(model)
    scheduler.step()
    assert vars(model[0]).keys() == vars(plain_model()[0]).keys()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_model_may_hold_traced_modules_and_empty_places():
    model = torch.nn.ModuleList([torch.jit.trace(plain_model(), images()), None, SDConv2d(4, 4, 3, rate=0.5)])
    RateScheduler(model, lambda step: 0.5)
    assert model[2].current_rate == 0.25


def test_a_list_of_models_and_a_step_by_number():
    model = small_model()
    ema = copy.deepcopy(model)
    scheduler = RateScheduler([model, ema], schedules.linear(10))
    for t, rate in ((4, 0.2), (None, 0.25), (torch.tensor(2), 0.1), (0, 0)):
        scheduler.step(t)
        assert model[2].current_rate == ema[4].current_rate == rate
    assert json.dumps(scheduler.state_dict()) == '{"version": 1, "step": 0}'


@pytest.mark.parametrize(("t", "error"), [(-1, ValueError), (0.5, TypeError)])
def test_a_bad_step_is_named(t, error):
    with pytest.raises(error, match=r"^t must"):
        RateScheduler(small_model(), schedules.linear(10)).step(t)


def test_layers_at_one_rate_share_a_table_that_is_made_once():
    first, second = SDConv2d(4, 4, 3, rate=0.3), SDConv2d(8, 8, 3, rate=0.3)
    assert first._sdc_fast.rings(True, first.weight) is second._sdc_fast.rings(True, second.weight)


def test_state_is_plain_data_that_later_releases_must_read():
    model = small_model()
    scheduler = RateScheduler(model, schedules.linear(10))
    scheduler.load_state_dict(json.loads('{"version": 1, "step": 4}'))
    assert model[2].current_rate == 0.2
    scheduler.step()
    assert json.dumps(scheduler.state_dict()) == '{"version": 1, "step": 5}'


@pytest.mark.parametrize("state", [{}, {"version": 2, "step": 1}, {"version": 1, "step": -1}, {"last_epoch": 3}])
def test_foreign_state_is_refused(state):
    with pytest.raises(ValueError, match="state"):
        RateScheduler(small_model(), schedules.linear(10)).load_state_dict(state)


@pytest.mark.parametrize("factor", [2, -1, math.nan, math.inf])
def test_a_factor_that_makes_no_rate_changes_nothing(factor):
    model = small_model()
    model[2].rate = 0.1
    scheduler = RateScheduler(model, [1.5, factor].__getitem__)
    with pytest.raises(ValueError, match="factor"):
        scheduler.step()
    with pytest.raises(ValueError, match="factor"):
        model[4].rate = 0.7
    assert (model[2].current_rate, model[4].current_rate) == (0.1 * 1.5, 0.75)
    assert scheduler.state_dict()["step"] == 0


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="convert"):
        RateScheduler(plain_model(), schedules.linear(4))
    with pytest.raises(TypeError, match="schedule"):
        RateScheduler(small_model(), "linear")
    with pytest.raises(TypeError, match="model"):
        RateScheduler(small_model().parameters(), schedules.linear(4))
    with pytest.raises(TypeError, match="model"):
        RateScheduler(torch.optim.SGD(small_model().parameters()), schedules.linear(4))


@on_cpu_backends
@pytest.mark.parametrize("how", ["plain", "reentrant", "non-reentrant", "hooks"])
def test_steps_between_a_forward_and_its_backward_leave_it_alone(how, backend):
    model = small_model(backend, 0.9)
    scheduler = RateScheduler(model, lambda step: 1 / (step + 1))

    def forward(x):
        if how == "hooks":
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
                return model(x)
        return model(x) if how == "plain" else checkpoint(model, x, use_reentrant=how == "reentrant")

    for _ in range(2):
        wanted = step(oracle(model), images())
        found = step(model, images(), forward=forward, before_backward=lambda: (scheduler.step(), scheduler.step()))
        assert_same(found, wanted)


def test_a_captured_graph_sees_new_rates_and_its_backward_does_not(monkeypatch):
    """A graph holds addresses, as the arrays here do. This is the GPU's logic, on CPU tensors."""
    monkeypatch.setattr(state, "_replays_graphs", lambda device: True)
    monkeypatch.setattr(state, "is_capturing", lambda device: True)
    layer = SDConv2d(4, 4, 3, rate=0.5)
    rings = layer._sdc_fast.rings(True, layer.weight)
    saved, at_address = rings.values, rings.values.data.numpy()
    assert rings.volatile
    layer.rate = 0.1
    layer.load_state_dict(layer.half().float().state_dict())
    with torch.inference_mode():
        layer.rate = 0.2
    assert at_address.flatten() == pytest.approx([0.1, 0.2, 1 / 0.9, 1 / 0.8])
    assert saved[1].tolist() == pytest.approx([1 / 0.75, 2])
    assert not rings.values.is_inference()


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_schedule_and_draws_anew(backend, device):
    layer, x = SDConv2d(16, 256, 3, rate=0.8, bias=False, backend=backend).to(device), images(2, 16, device=device)
    scheduler = RateScheduler(layer, schedules.linear(1))
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)

    def empty_filters():
        graph.replay()
        return (y == 0).all(dim=(0, 2, 3))

    assert not empty_filters().any()
    scheduler.step()
    first, second = empty_filters(), empty_filters()
    assert 0.25 < first.float().mean() < 0.55
    assert not torch.equal(first, second)
