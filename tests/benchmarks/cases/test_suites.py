import dataclasses

import pytest
import timm
import torch
import torchvision
from timm.layers import MixedConv2d
from torch import nn

from benchmarks.cases import workloads
from benchmarks.cases.suites import plan
from benchmarks.cases.workloads import ROWS, Layer
from benchmarks.options import MODES, SIZES
from examples.cifar10.model import ResNet


def layers_of(model, size):
    found = set()

    def note(layer, args):
        parts = list(layer.values()) if isinstance(layer, MixedConv2d) else [layer]
        sizes = tuple(part.kernel_size[0] for part in parts)
        filters, groups = (sum(getattr(part, name) for part in parts) for name in ("out_channels", "groups"))
        kernel, first = sizes if len(sizes) > 1 else sizes[0], parts[0]
        found.add(
            Layer(args[0].shape[1], filters, args[0].shape[2], kernel, first.stride[0], groups, first.bias is not None)
        )

    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, MixedConv2d)):
            layer.register_forward_pre_hook(note)
    with torch.no_grad():
        model.eval()(torch.empty(1, 3, size, size))
    return found


@pytest.mark.parametrize(
    ("make", "size", "shapes"),
    [
        (lambda: ResNet(32, 16, 10), 32, workloads.RESNET32),
        (torchvision.models.resnet50, 224, (*workloads.RESNET50, workloads.RESNET50_STRIDED)),
        (torchvision.models.efficientnet_b0, 224, workloads.EFFICIENTNET_B0),
        (torchvision.models.convnext_tiny, 224, workloads.CONVNEXT_T),
        (lambda: timm.create_model("mixnet_m"), 224, workloads.MIXNET_M),
        (lambda: torchvision.models.inception_v3(init_weights=False), 299, [workloads.INCEPTION_V3_5X5]),
    ],
    ids=["resnet32", "resnet50", "efficientnet", "convnext", "mixnet", "inception"],
)
def test_shapes_are_the_real_networks(make, size, shapes):
    with torch.device("meta"):
        real = layers_of(make(), size)
    assert {dataclasses.replace(shape, batches=Layer.batches) for shape in shapes} <= real


@pytest.mark.parametrize("gpu", [False, True])
def test_full_run_has_every_shape_and_study(gpu):
    cases = plan("full", gpu, 2)
    for name, row in ROWS.items():
        assert {case.shape for case in cases if case.row == name} == set(row.shapes)
    assert {case.row for case in cases} - set(ROWS) == {"rate", "kernel", "memory"} | (set() if gpu else {"threads"})
    assert {case.mode for case in cases} == (set(MODES) if gpu else {"eager"})


def test_gpu_run_reaches_every_kind_of_layer_in_every_mode_before_any_second_shape():
    cases = plan("gpu", True, 8)
    second = next(
        index for index, case in enumerate(cases) if case.row in ROWS and case.shape != ROWS[case.row].shapes[0]
    )
    layer_rows = [name for name, row in ROWS.items() if isinstance(row.shapes[0], Layer)]
    reached = {(case.row, case.mode, case.precision) for case in cases[:second]}
    assert reached >= {(row, mode, kind) for row in layer_rows for mode in MODES for kind in ("bfloat16", "float32")}


@pytest.mark.parametrize("size", SIZES)
def test_unknown_row_is_named(size):
    with pytest.raises(ValueError, match=r"has the rows .*; got resnet18"):
        plan(size, False, 2, rows=["resnet18"])
