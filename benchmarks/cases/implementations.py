"""Turning a case into modules and steps that can be timed: ours, the baselines, and ONNX Runtime."""

import copy
import functools
import importlib
import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import MixedConv2d
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

import sdc_fast
from benchmarks.cases import depthwise, layers, models
from benchmarks.cases.baselines import PLAIN
from benchmarks.cases.layers import Results
from benchmarks.cases.suites import Case
from benchmarks.cases.workloads import Layer, Network
from benchmarks.run.timing import Step, estimate
from benchmarks.run.trace import PASSES

_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}


def implementations(case: Case, device: torch.device) -> "Implementations":
    return (NetworkImplementations if isinstance(case.shape, Network) else Implementations)(case, device)


class Implementations:
    """The ways to do a layer's work, all with the same weights and data."""

    differentiates_input = True

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.dtype = case, device, getattr(torch, case.precision, torch.float32)
        self._maps: dict[tuple[Any, ...], Tensor] = {}
        torch.manual_seed(0)
        with device:
            self.plain: Any = self._plain().to(self.dtype)

    def _plain(self) -> nn.Module:
        assert isinstance(self.case.shape, Layer)
        return layers.plain(self.case.shape, self.case.via)

    def _random(self, shape: Sequence[int], dtype: torch.dtype, layout: str, seed: int) -> Tensor:
        """Return the same random maps for every implementation, leaving the draw's generator alone."""
        key = (shape, dtype, layout, seed)
        if (found := self._maps.get(key)) is None:
            values = torch.randn(shape, device=self.device, generator=torch.Generator(self.device).manual_seed(seed))
            if self.case.sparse:
                values.relu_()[..., : shape[-1] // 2] = 0
            found = self._maps[key] = values.to(dtype).contiguous(memory_format=self._format(layout))
        return found

    def _format(self, layout: str) -> torch.memory_format:
        return _FORMATS[self.case.shape.rank if layout == "NHWC" else 1]

    def input(self, layout: str, sample_shape: Sequence[int] | None = None) -> Tensor:
        return self._random((self.case.batch, *(sample_shape or self.case.shape.sample_shape)), self.dtype, layout, 1)

    def baseline_names(self, layout: str) -> list[str]:
        """Name the ways in plain PyTorch. The first is the one that the others' results are checked against."""
        if self.case.masks and self.case.per == "sample":
            return ["grouped", "rings"]
        return [self._usual_way, *self._alternatives(self.plain, self.case.shape.sample_shape)]

    @property
    def _usual_way(self) -> str:
        return "mask" if self.case.masks and not isinstance(self.plain, MixedConv2d) else "plain"

    def _alternatives(self, layer: nn.Module, sample_shape: Sequence[int]) -> dict[str, depthwise.Convolution]:
        usable = type(layer) in PLAIN.values() and self.case.via in ("layer", "accelerate")
        return depthwise.alternatives(layer, sample_shape[1:]) if usable else {}

    def baseline(self, name: str, layout: str) -> nn.Module:
        """Build one of `baseline_names`, or "plain"."""
        return self._ready(self._baseline_layer(self.plain, self.case.shape.sample_shape, name), layout)

    def _baseline_layer(self, plain: nn.Module, sample_shape: Sequence[int], name: str) -> nn.Module:
        alternatives = self._alternatives(plain, sample_shape)
        layer: Any = layers.baseline(plain, self.case, self._usual_way if name in alternatives else name)
        if name in alternatives:
            layer._conv_forward = alternatives[name]
        return layer

    def ours(self, backend: str, layout: str) -> nn.Module:
        return self._ready(layers.ours(self.plain, self.case, backend), layout)

    def _ready(self, module: Any, layout: str) -> nn.Module:
        return module.to(memory_format=self._format(layout)).train(self.case.training)

    def layer_counts(self) -> dict[str, int]:
        """Count, for each pass of a step, the layers of ours that run it on a backend."""
        takes = self.case.masks or self.case.via != "layer" or isinstance(self.plain, MixedConv2d)
        return dict.fromkeys(PASSES if self.case.gradients else PASSES[:1], int(takes))

    def autocast(self) -> AbstractContextManager:
        if not self.case.precision.startswith("autocast-"):
            return nullcontext()
        dtype = getattr(torch, self.case.precision.removeprefix("autocast-"))
        return torch.autocast(self.device.type, dtype, cache_enabled=False)  # A CUDA graph would lack a cached cast.

    def step(self, module: Any, layout: str) -> Callable[[], Any]:
        return self._layer_step(module, self.input(layout), layout)

    def _layer_step(self, layer: Any, x: Tensor, layout: str) -> Callable[[], Sequence[Tensor]]:
        x = x.detach().requires_grad_(self.case.gradients)
        leaves, casting = [x, *layer.parameters()], self.autocast()

        def forward_only() -> Sequence[Tensor]:
            with torch.no_grad(), casting:
                return (layer(x),)

        def with_gradients() -> Sequence[Tensor]:
            with casting:
                y = layer(x)
            return y.detach(), *torch.autograd.grad(y, leaves, self._random(y.shape, y.dtype, layout, 2))

        return with_gradients if self.case.gradients else forward_only

    def results(self, module: nn.Module, step: Callable[[], Any], layout: str) -> Results:
        """Return what the step computes from a fixed seed."""
        return _seeded_results(module, step)

    def passes(self, layer: nn.Module, layout: str) -> dict[str, Step]:
        """Return a layer's three passes as eager steps. Each gradient is of one fixed draw."""

        def forward(x: Tensor, record: bool) -> Tensor:
            with self.autocast(), torch.set_grad_enabled(record):
                return layer(x)

        def gradient(of_input: bool) -> Step:
            x = self.input(layout).detach().requires_grad_(of_input)
            layer.requires_grad_(not of_input)  # Or the pass would compute both gradients.
            torch.manual_seed(0)
            y = forward(x, True)
            layer.requires_grad_(True)
            leaves = [x] if of_input else list(layer.parameters())
            dy = self._random(y.shape, y.dtype, layout, 2)
            return lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)

        alone = functools.partial(forward, self.input(layout), False)
        return dict(zip(PASSES, (alone, gradient(True), gradient(False)), strict=True))

    def onnx_runtime(self) -> tuple[Callable[[], Any], Tensor]:
        """Return ONNX Runtime's forward pass of the plain module, on as many threads as torch, and torch's output."""
        onnxruntime = importlib.import_module("onnxruntime")  # A run on a GPU does without it.

        module, x, exported = self.baseline("plain", "NCHW"), self.input("NCHW"), io.BytesIO()
        # The newer exporter takes seconds for one layer, and gives the same operators.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(module, (x,), exported, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
        with torch.no_grad():
            return functools.partial(session.run, None, {"x": x.numpy()}), module(x)


class NetworkImplementations(Implementations):
    """The ways to do a whole model's work. The baseline "fastest" gives each layer the way that is fastest alone."""

    differentiates_input = False

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self._fastest_ways: dict[str, dict[tuple[torch.Size, str], str]] = {}
        # Each layer that ours replaces, with the shape of one sample there.
        self.layers: dict[str, torch.Size] = {}
        hooks = [
            self.plain.get_submodule(path).register_forward_pre_hook(
                lambda _, args, path=path: self.layers.update({path: args[0].shape[1:]})
            )
            for path, layer in self.ours("auto", "NCHW").named_modules()
            if type(layer) is not type(self.plain.get_submodule(path))
        ]
        # With the initial statistics, an untrained model's maps would fade away or blow up in evaluation.
        with torch.no_grad():
            self.plain.eval()(self.input("NCHW")[:1])
            if not case.training:
                update_bn([self.input("NCHW")], self.plain)
        for hook in hooks:
            hook.remove()

    def _plain(self) -> nn.Module:
        assert isinstance(self.case.shape, Network)
        return models.build(self.case.shape)

    def _kind(self, path: str) -> tuple[torch.Size, str]:
        return self.layers[path], str(self.plain.get_submodule(path))

    def _kinds(self) -> dict[tuple[torch.Size, str], str]:
        """Return the path of one layer of each kind."""
        return {self._kind(path): path for path in self.layers}

    def _time_ways(self, layout: str) -> dict[tuple[torch.Size, str], str]:
        def seconds(path: str, name: str) -> float:
            layer = self._ready(self._baseline_layer(self.plain.get_submodule(path), self.layers[path], name), layout)
            step = self._layer_step(layer, self.input(layout, self.layers[path]), layout)
            step()
            return estimate(step)

        found = {}
        for kind, path in self._kinds().items():
            ways = [self._usual_way, *self._alternatives(self.plain.get_submodule(path), self.layers[path])]
            found[kind] = min(ways, key=functools.partial(seconds, path)) if len(ways) > 1 else ways[0]
        return found

    def baseline_names(self, layout: str) -> list[str]:
        self._fastest_ways[layout] = self._time_ways(layout)
        differs = set(self._fastest_ways[layout].values()) != {self._usual_way}
        return [self._usual_way, "fastest"] if differs else [self._usual_way]

    def baseline(self, name: str, layout: str) -> nn.Module:
        model = copy.deepcopy(self.plain)
        for path, sample_shape in self.layers.items():
            way = self._fastest_ways[layout][self._kind(path)] if name == "fastest" else name
            model.set_submodule(path, self._baseline_layer(model.get_submodule(path), sample_shape, way))
        return self._ready(model, layout)

    def ours(self, backend: str, layout: str) -> nn.Module:
        model = copy.deepcopy(self.plain)
        if self.case.via == "layer":
            # The paper converts every 3x3 layer of its network, the first one too.
            include = (lambda _, layer: layer.kernel_size == (3, 3)) if self._is_the_papers else None
            return self._ready(sdc_fast.convert(model, self.case.rate, include=include, backend=backend), layout)
        for path, layer in list(model.named_modules()):
            if isinstance(layer, MixedConv2d) and all(part.groups == part.in_channels for part in layer.values()):
                model.set_submodule(path, layers.ours(layer, self.case, backend))
        return self._ready(sdc_fast.accelerate(model, backend=backend), layout)

    @property
    def _is_the_papers(self) -> bool:
        return self.case.row == "resnet32-step"

    def layer_counts(self) -> dict[str, int]:
        count, stems = len(self.layers), sum(shape[0] == 3 for shape in self.layers.values())
        return dict(zip(PASSES, (count, count - stems, count) if self.case.gradients else (count,), strict=False))

    def step(self, module: Any, layout: str) -> Callable[[], Any]:
        if not self.case.gradients:
            return super().step(module, layout)
        x, optimizer = self.input(layout), torch.optim.SGD(module.parameters(), lr=1e-4, momentum=0.9)
        labels, casting = torch.arange(len(x), device=x.device) % 10, self.autocast()

        def step() -> Sequence[Tensor]:
            with casting:
                loss = F.cross_entropy(module(x), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return (loss.detach(),)

        return step

    def results(self, module: nn.Module, step: Callable[[], Any], layout: str) -> Results:
        """Run each kind of layer alone: through a whole untrained model, rounding would hide a fault."""
        if not torch.isfinite(step()[0]).all():
            raise AssertionError(f"the model's result in {layout} is not finite")
        found: Results = {}
        for (sample_shape, _), path in self._kinds().items():
            layer, plain = module.get_submodule(path), self.plain.get_submodule(path)
            # Training has moved the weights, and each implementation has trained for its own number of steps.
            is_mixed = isinstance(layer, sdc_fast.MixConv2d)
            layer.load_state_dict((layers.ours(plain, self.case, "auto") if is_mixed else plain).state_dict())
            results = _seeded_results(layer, self._layer_step(layer, self.input(layout, sample_shape), layout))
            found |= {f"{what} of {path}": tensor for what, tensor in results.items()}
        return found


def _seeded_results(layer: nn.Module, step: Callable[[], Sequence[Tensor]]) -> Results:
    torch.manual_seed(0)
    tensors = step()
    names = ("output", "input gradient", *(f"{name} gradient" for name, _ in layer.named_parameters()))
    found = {name: tensor.clone() for name, tensor in zip(names, tensors, strict=False)}  # A graph reuses its outputs.
    return dict(layers.joined(found)) if isinstance(layer, MixedConv2d) else found
