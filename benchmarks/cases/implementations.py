"""Turning a case into steps that can be timed: our layers, their baselines and the plain convolution."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from timm.layers import MixedConv2d
from torch import Tensor, nn

import sdc_fast
from benchmarks.cases.baselines import GroupedConv2d, MaskedConv2d, RingByRingConv2d
from benchmarks.cases.suites import Case
from benchmarks.cases.workloads import Layer, Network
from benchmarks.run.timing import Step
from benchmarks.run.trace import PASSES, Trace, watch
from examples.cifar10.model import ResNet
from sdc_fast.rings import drop_probabilities, outer_ring, tap_rings

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
MASKING = {"mask": MaskedConv2d, "grouped": GroupedConv2d, "rings": RingByRingConv2d}
Results = dict[str, Tensor]


@dataclass
class Side:
    """One way to do a case's work. ``results`` are what it computed from a fixed seed."""

    module: nn.Module
    input: Tensor
    step: Step
    results: Results
    routes: Trace


def baseline_names(case: Case) -> tuple[str, ...]:
    if isinstance(case.shape, Layer) and len(case.shape.kernels) > 1:
        return ("timm",)
    if not case.training:
        return ("plain",)
    return ("grouped", "rings") if case.per == "sample" else ("mask",)


def autocast(case: Case, device: torch.device) -> AbstractContextManager:
    if not case.precision.startswith("autocast-"):
        return nullcontext()
    # A cast that is cached would be missing from a CUDA graph.
    return torch.autocast(device.type, getattr(torch, case.precision.removeprefix("autocast-")), cache_enabled=False)


class Sides:
    """Builds a case's sides, all with the same weights and data."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        dtype = getattr(torch, case.precision, torch.float32)
        torch.manual_seed(0)
        self.plain = _plain(case.shape).to(device, dtype)
        channels = case.shape.channels if isinstance(case.shape, Layer) else 3
        data = torch.randn(case.batch, channels, case.shape.size, case.shape.size, device=device, dtype=dtype)
        self.inputs = {layout: data.clone(memory_format=form) for layout, form in LAYOUTS.items()}
        self._upstream = functools.cache(functools.partial(_upstream, device))

    def build(self, name: str, layout: str, rate: float | None = None) -> Side:
        """``name`` is "plain", one of `baseline_names`, or the backend for our layers."""
        case, x = self.case, self.inputs[layout]
        rate = case.rate if rate is None else rate
        module: Any = self._network(name, rate) if isinstance(case.shape, Network) else self._layer(name, rate)
        module = module.to(memory_format=LAYOUTS[layout]).train(case.training)
        callee = torch.compile(module, fullgraph=True, dynamic=False) if case.mode == "compiled" else module
        if isinstance(case.shape, Network):
            results = self._layer_by_layer(module, layout)
            step, routes = self._in_mode(self._network_step(callee, x), name)
            if not torch.isfinite(step()):
                raise AssertionError(f"the loss of {name} in {layout} is not finite")
            return Side(module, x, step, results, routes)
        step, routes = self._in_mode(self._layer_step(callee, x, layout), name)
        return Side(module, x, step, _seeded_results(module, step), routes)

    def passes(self, side: Side, layout: str) -> dict[str, Step]:
        """Return a layer's three passes as eager steps. Each gradient is of one fixed draw."""

        def forward(x: Tensor, record: bool) -> Tensor:
            with autocast(self.case, self.device), torch.set_grad_enabled(record):
                return side.module(x)

        def gradient(of_input: bool) -> Step:
            x = side.input.detach().requires_grad_(of_input)
            side.module.requires_grad_(not of_input)  # Or the pass would compute both gradients.
            torch.manual_seed(0)
            y = forward(x, True)
            side.module.requires_grad_(True)
            leaves = [x] if of_input else list(side.module.parameters())
            dy = self._upstream(y.shape, y.dtype, layout)
            return lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)

        return dict(zip(PASSES, (lambda: forward(side.input, False), gradient(True), gradient(False)), strict=True))

    def _layer(self, name: str, rate: float) -> nn.Module:
        case, plain = self.case, self.plain
        assert isinstance(case.shape, Layer) and isinstance(plain, nn.Conv2d)
        if name == "plain":
            return copy.deepcopy(plain)
        if len(case.shape.kernels) > 1:
            return _mixconv(case.shape, plain, name)
        if case.functional:
            return _Functional(plain, rate, name)
        if name in MASKING:
            return _like(plain, MASKING[name], rate=rate, per=case.per)
        return _like(plain, sdc_fast.SDConv2d, rate=rate, per=case.per, backend=name)

    def _network(self, name: str, rate: float) -> nn.Module:
        model = copy.deepcopy(self.plain)
        if name in MASKING:
            for path in self._converted_inputs:
                model.set_submodule(path, _like(model.get_submodule(path), MASKING[name], rate=rate))
        elif name != "plain":
            self._convert(model, rate, name)
        return model

    def _convert(self, model: nn.Module, rate: float, backend: str) -> nn.Module:
        include = (lambda _, layer: layer.kernel_size == (3, 3)) if isinstance(model, ResNet) else None
        return sdc_fast.convert(model, rate, include=include, backend=backend)

    @functools.cached_property
    def _converted_inputs(self) -> dict[str, torch.Size]:
        """The path of each layer that `convert` takes, and the shape of one sample there."""
        model, shapes = self._convert(copy.deepcopy(self.plain), 0, "auto").eval(), {}
        for path, layer in model.named_modules():
            if isinstance(layer, sdc_fast.SDConv2d):
                layer.register_forward_pre_hook(lambda _, args, path=path: shapes.update({path: args[0].shape[1:]}))
        with torch.no_grad():
            model(self.inputs["NCHW"][:1])
        return shapes

    def _layer_by_layer(self, model: nn.Module, layout: str) -> Results:
        """Run each kind of converted layer alone: through a whole untrained model, rounding would hide a fault."""
        kinds = {(shape, str(self.plain.get_submodule(path))): path for path, shape in self._converted_inputs.items()}
        results: Results = {}
        for (shape, _), path in kinds.items():
            layer = model.get_submodule(path)
            x = _upstream(self.device, (self.case.batch, *shape), self.inputs[layout].dtype, layout)
            found = _seeded_results(layer, self._layer_step(layer, x, layout))
            results |= {f"{what} of {path}": tensor for what, tensor in found.items()}
        return results

    def _layer_step(self, layer: Any, x: Tensor, layout: str) -> Callable[[], Sequence[Tensor]]:
        x = x.detach().requires_grad_(self.case.gradients)
        leaves, casting = [x, *layer.parameters()], autocast(self.case, self.device)

        def forward_only() -> Sequence[Tensor]:
            with torch.no_grad(), casting:
                return (layer(x),)

        def with_gradients() -> Sequence[Tensor]:
            with casting:
                y = layer(x)
            return y.detach(), *torch.autograd.grad(y, leaves, self._upstream(y.shape, y.dtype, layout))

        return with_gradients if self.case.gradients else forward_only

    def _network_step(self, model: Any, x: Tensor) -> Callable[[], Tensor]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
        labels, casting = torch.arange(len(x), device=x.device) % 10, autocast(self.case, self.device)

        def step() -> Tensor:
            with casting:
                loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def _in_mode(self, step: Callable[[], Any], name: str) -> tuple[Callable[[], Any], Trace]:
        """Compile or capture the step, and see what `auto` runs in it."""
        watching: Any = watch(self._our_layers()) if name == "auto" else nullcontext({})
        if self.case.mode == "graph":
            return _captured(step, watching, *self._graph_memory)
        if self.case.mode == "compiled" or name == "auto":
            step()
        with watching as routes:
            if name == "auto":
                step()
        return step, routes

    @functools.cached_property
    def _graph_memory(self) -> tuple[torch.cuda.Stream, Any]:
        """One stream and pool for all sides, which replay in turns: a small card has no room for one each."""
        return torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def _our_layers(self) -> dict[str, int]:
        """Count the layers that run each pass on a backend. In evaluation an `SDConv2d` is torch's own convolution."""
        case = self.case
        if isinstance(case.shape, Network):
            count = len(self._converted_inputs)
            return dict(zip(PASSES, (count, count - ("stem" in self._converted_inputs), count), strict=True))
        return dict.fromkeys(PASSES if case.gradients else PASSES[:1], int(baseline_names(case) != ("plain",)))


class _Functional(nn.Module):
    """`sdc_fast.conv2d`, or its mask, on radii that the caller already has."""

    def __init__(self, plain: nn.Conv2d, rate: float, name: str) -> None:
        super().__init__()
        self.weight, self.bias, self.name = copy.deepcopy(plain.weight), copy.deepcopy(plain.bias), name
        self.options: Any = (plain.stride, plain.padding, plain.dilation, plain.groups)
        device, kernel = self.weight.device, plain.kernel_size
        torch.manual_seed(0)
        self.radius = sdc_fast.sample_radius(plain.out_channels, kernel, rate, device=device)
        self.scale = 1 / (1 - torch.tensor(drop_probabilities(rate, outer_ring(kernel)), device=device))
        self.rings = tap_rings(kernel, device)
        self.tap_scale = self.scale[self.rings].to(self.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.name in MASKING:
            mask = (self.rings <= self.radius.view(-1, 1, 1, 1)) * self.tap_scale
            return F.conv2d(x, self.weight * mask, self.bias, *self.options)
        return sdc_fast.conv2d(
            x, self.weight, self.radius, self.bias, *self.options, ring_scale=self.scale, backend=self.name
        )


def _plain(shape: Layer | Network) -> nn.Module:
    if isinstance(shape, Network):
        return ResNet(32, 16, 10) if shape.name == "resnet32" else torchvision.models.get_model(shape.name)
    kernel = max(shape.kernels)
    options: Any = {name: getattr(shape, name) for name in ("stride", "dilation", "groups", "bias", "padding_mode")}
    return nn.Conv2d(shape.channels, shape.filters, kernel, padding=shape.dilation * (kernel // 2), **options)


def _like(plain: Any, kind: Any, **options: Any) -> nn.Module:
    sizes = (plain.in_channels, plain.out_channels, plain.kernel_size, plain.stride, plain.padding, plain.dilation)
    rest = (plain.groups, plain.bias is not None, plain.padding_mode, plain.weight.device, plain.weight.dtype)
    layer = kind(*sizes, *rest, **options)
    layer.load_state_dict(plain.state_dict())
    return layer


def _mixconv(shape: Layer, plain: nn.Conv2d, name: str) -> nn.Module:
    channels, state = shape.channels, plain.state_dict()
    if name != "timm":
        layer: Any = sdc_fast.MixConv2d(channels, shape.kernels, shape.stride, shape.bias, backend=name)
    else:
        layer = MixedConv2d(channels, channels, list(shape.kernels), shape.stride, depthwise=True, bias=shape.bias)
        parts = {kind: tensor.split(layer.splits) for kind, tensor in state.items()}
        state = {f"{index}.{kind}": part for kind in parts for index, part in enumerate(parts[kind])}
        for index, size in enumerate(shape.kernels):
            state[f"{index}.weight"] = _resized(state[f"{index}.weight"], size)
    layer.to(plain.weight.device, plain.weight.dtype).load_state_dict(state)
    return layer


def _resized(kernel: Tensor, size: int) -> Tensor:
    """Crop a kernel to its middle, or surround it with zeros."""
    return F.pad(kernel, [(size - kernel.shape[-1]) // 2] * 4)


def _upstream(device: torch.device, shape: Sequence[int], dtype: torch.dtype, layout: str) -> Tensor:
    """Return the same random maps for every side, leaving the draw's generator alone."""
    values = torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(1))
    return values.to(dtype).contiguous(memory_format=LAYOUTS[layout])


def _seeded_results(layer: nn.Module, step: Callable[[], Sequence[Tensor]]) -> Results:
    torch.manual_seed(0)
    tensors = step()
    names = ("output", "input gradient", *(f"{name} gradient" for name, _ in layer.named_parameters()))
    found = {name: tensor.clone() for name, tensor in zip(names, tensors, strict=False)}  # A graph reuses its outputs.
    return dict(_joined(found)) if isinstance(layer, MixedConv2d) else found


def _joined(found: Results) -> Iterator[tuple[str, Tensor]]:
    """Turn timm's gradients, such as ``0.weight gradient`` and ``1.weight gradient``, into `MixConv2d`'s."""
    for name in dict.fromkeys(key.split(".")[-1] for key in found):
        parts = [tensor for key, tensor in found.items() if key.endswith(name)]
        if name == "weight gradient":
            parts = [_resized(part, max(other.shape[-1] for other in parts)) for part in parts]
        yield name, torch.cat(parts)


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
    with watching as routes, torch.cuda.graph(graph, pool, stream):
        results = step()

    def replay(owner: object = step) -> Any:  # The step holds tensors that the graph reads, such as the optimizer's.
        graph.replay()
        return results

    return replay, routes
