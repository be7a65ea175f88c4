"""Converted models in eager training loops."""

import copy
import io
import pickle

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdc_fast
from sdc_fast import MixConv2d, RateScheduler, schedules
from tests.nn.models import assert_same, images, on_cpu_backends, oracle, plain_model, small_model, step


def both_layers(backend="auto"):
    return nn.Sequential(small_model(backend, 0.3), MixConv2d(4, (1, 3), backend=backend))


def train(model, optimizer, scheduler, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(torch.randn(4, 3, 7, 6)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def set_up(backend="auto"):
    model = small_model(backend)
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), RateScheduler(model, schedules.linear(8))


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@on_cpu_backends
def test_resuming_gives_the_same_losses(backend):
    parts = set_up(backend)
    train(*parts, 4)
    states, rng = through_a_file(([part.state_dict() for part in parts], torch.get_rng_state()), weights_only=True)
    wanted = train(*parts, 6)
    resumed = set_up(backend)
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(rng)
    assert resumed[0][2].current_rate == 0.25
    assert train(*resumed, 6) == wanted


def test_checkpoints_pass_both_ways():
    parts, plain = set_up(), plain_model()
    train(*parts, 3)
    plain.load_state_dict(through_a_file(parts[0].state_dict()), strict=True)
    fresh = small_model().eval()
    fresh.load_state_dict(plain.state_dict(), strict=True)
    assert torch.equal(plain(images()), parts[0].eval()(images()))
    assert torch.equal(plain(images()), fresh(images()))


@on_cpu_backends
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant"])
def test_activation_checkpointing(how, backend):
    model = small_model(backend, per="sample")

    def forward(x):
        return checkpoint.checkpoint_sequential(model, 3, x, use_reentrant=how == "reentrant")

    assert_same(step(model, images(), forward=forward), step(oracle(model), images()))


def test_selective_checkpointing():
    model = small_model()

    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])

    def forward(x):
        return checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    assert_same(step(model, images(), forward=forward), step(oracle(model), images()))


@on_cpu_backends
def test_each_call_before_a_backward_keeps_its_own_radii(backend):
    model = small_model(backend)
    found, wanted = (step(m, images(), forward=lambda x, m=m: m(x) * m(x.flip(2))) for m in (model, oracle(model)))
    assert_same(found, wanted)


@on_cpu_backends
def test_a_gradient_penalty(backend):
    def penalty(model):
        return step(
            model, images(), forward=lambda x: torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]
        )

    model = small_model(backend)
    assert_same(penalty(model), penalty(oracle(model)))


@pytest.mark.parametrize(("dtype", "backend"), [(torch.float16, "auto"), (torch.float32, "cpu")])
def test_grad_scaler_skips_overflows_and_then_steps(dtype, backend):
    model, twin = small_model(backend), oracle(small_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)

    def scaled_step(x):
        optimizer.zero_grad()
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            y = model(x)
        assert y.dtype == dtype
        scaler.scale(y.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    hook = model[2].register_forward_pre_hook(lambda layer, args: args[0] + torch.inf)
    scaled_step(images())
    hook.remove()
    assert scaler.get_scale() == 2.0**9
    assert_same(model.parameters(), twin.parameters(), 0)
    scaled_step(images())
    assert scaler.get_scale() == 2.0**9
    torch.manual_seed(0)
    twin(images()).square().mean().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()], 2e-3)
    assert not torch.equal(model[2].weight, twin[2].weight)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_per_sample_gradients(randomness):
    def gradients(model):
        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, x).square().sum()

        torch.manual_seed(0)
        batched = torch.func.vmap(torch.func.grad(loss), (None, 0), randomness=randomness)
        return batched(dict(model.named_parameters()), images(3)).values()

    model = both_layers()
    assert_same(gradients(model), gradients(oracle(model)))


def test_an_ensemble_on_a_meta_template():
    models = [both_layers(), both_layers()]
    template = copy.deepcopy(models[0]).to("meta")
    parameters, _ = torch.func.stack_module_state(models)
    torch.manual_seed(0)
    ensemble = torch.func.vmap(lambda p: torch.func.functional_call(template, p, images()), randomness="same")
    assert_same(ensemble(parameters), [step(model, images())[0] for model in models])


def test_a_named_backend_refuses_what_raw_pointers_would_bypass():
    model = small_model("cpu")
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda x: model(x).sum())(images())
    with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="dispatch mode"):
        model(images())


def test_flop_counter_counts_as_for_conv2d():
    totals = []
    for model in (small_model(), plain_model()):
        with FlopCounterMode(display=False) as counter:
            step(model, images())
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


def test_a_model_built_from_fake_tensors():
    with FakeTensorMode():
        model = nn.Sequential(sdc_fast.SDConv2d(3, 4, 3), MixConv2d(4))
        model(torch.ones(2, 3, 7, 6)).sum().backward()
    assert model[0].weight.grad.shape == (4, 3, 3, 3)


@pytest.mark.parametrize("library", ["torch", "timm"])
def test_an_ema_copy_is_that_of_the_plain_model(library):
    def average(model):
        if library == "timm":
            ema = ModelEmaV3(model, 0.5)
            return ema.module, ema.update
        ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
        return ema.module.eval(), ema.update_parameters

    parts, plain = set_up(), plain_model()
    (ours, update_ours), (theirs, update_theirs) = average(parts[0]), average(plain)
    for _ in range(3):
        train(*parts, 1)
        plain.load_state_dict(parts[0].state_dict())
        update_ours(parts[0])
        update_theirs(plain)
    assert torch.equal(ours(images()), theirs(images()))
    assert ours[2].rate == 0.5


@on_cpu_backends
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_a_file(m, weights_only=False)],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_copies_after_a_step_keep_the_rate_and_are_independent(duplicate, backend):
    model = both_layers(backend)
    scheduler = RateScheduler(model, lambda step: 0.5 / (step + 1))
    wanted = step(model, images())
    twin = duplicate(model)
    scheduler.step()
    assert (twin[0][2].rate, twin[0][2].current_rate) == (0.3, 0.15)
    assert_same(step(twin, images()), wanted, 0)


def test_a_pickled_layer_holds_plain_data_only():
    for layer in (sdc_fast.SDConv2d(8, 8, 3), sdc_fast.RadiusConv2d(8, 8, 3), MixConv2d(8)):
        with torch.serialization.safe_globals([type(layer), set]):
            assert repr(through_a_file(layer, weights_only=True)) == repr(layer)


@on_cpu_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casts_keep_the_rate(dtype, backend):
    model, wanted = both_layers(backend).to(dtype).float(), both_layers(backend)
    wanted.load_state_dict(model.state_dict())
    assert model[0][2].current_rate == 0.3
    assert_same(step(model, images()), step(wanted, images()), 0)


@on_cpu_backends
@pytest.mark.parametrize("how", ["to_empty", "assign", "by hand"])
def test_construction_on_the_meta_device(how, backend):
    wanted = both_layers(backend)
    with torch.device("meta"):
        model = both_layers(backend)
    if backend == "auto":
        assert model(images().to("meta")).shape == (2, 4, 4, 3)
    if how == "by hand":
        for layer, source in zip(model.modules(), wanted.modules(), strict=True):
            for name, parameter in source.named_parameters(recurse=False):
                setattr(layer, name, copy.deepcopy(parameter))
    else:
        model = model.to_empty(device="cpu") if how == "to_empty" else model
        model.load_state_dict(wanted.state_dict(), assign=how == "assign")
    assert_same(step(model, images()), step(wanted, images()), 0)


@on_cpu_backends
def test_inference_mode(backend):
    wanted, trained = both_layers(backend), both_layers(backend)
    with torch.inference_mode():
        built = both_layers(backend)
        trained[0][2].rate = 0.6
        trained(images())
    built[0][2].rate = wanted[0][2].rate = 0.6
    results = step(wanted, images())
    with torch.inference_mode():
        torch.manual_seed(0)
        assert_same([built(images())], results[:1], 0)
    assert_same(step(trained, images()), results, 0)
