"""The shapes, from real networks at their usual resolution, and the speed-up that each row aims at."""

from dataclasses import dataclass, replace

CPU_BATCH, GPU_BATCH = 32, 128


@dataclass(frozen=True)
class Layer:
    """A convolution with ``rank`` equal axes, padded to keep its size. A tuple of kernel sizes is a MixConv."""

    channels: int
    filters: int
    size: int
    kernel: int | tuple[int, ...]
    stride: int = 1
    groups: int = 1
    bias: bool = False
    dilation: int = 1
    padding_mode: str = "zeros"
    batches: tuple[int, int] = (CPU_BATCH, GPU_BATCH)
    rank: int = 2

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.channels, *[self.size] * self.rank)

    @property
    def kernels(self) -> tuple[int, ...]:
        return (self.kernel,) if isinstance(self.kernel, int) else self.kernel

    @property
    def out_size(self) -> int:
        return (self.size - 1) // self.stride + 1

    def __str__(self) -> str:
        depthwise = self.groups == self.channels == self.filters
        words = [f"{self.channels}dw" if depthwise else f"{self.channels}>{self.filters}"]
        words += ["x".join([str(self.size)] * self.rank), "k" + ",".join(map(str, self.kernels))]
        extras = {"s": self.stride, "d": self.dilation, "g": 1 if depthwise else self.groups}
        words += [f"{letter}{value}" for letter, value in extras.items() if value > 1]
        return " ".join(words if self.padding_mode == "zeros" else [*words, self.padding_mode])


@dataclass(frozen=True)
class Network:
    """A whole model of `MODEL_TITLES`, on images or on a sequence of ``size`` frames."""

    name: str
    size: int
    batches: tuple[int, int]
    channels: int = 3
    rank: int = 2

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.channels, *[self.size] * self.rank)

    def __str__(self) -> str:
        return f"{self.name} " + "x".join([str(self.size)] * self.rank)


@dataclass(frozen=True)
class Row:
    """Shapes that share a target. The first stands for the row when time is short."""

    title: str
    shapes: tuple[Layer | Network, ...]
    cpu_target: float
    gpu_target: str
    rate: float = 0.1
    per: str = "filter"
    # How our layers are made: see `Case.via`.
    via: str = "layer"
    # If there are any, the row is the forward pass in evaluation, at each of these batches.
    evaluation_batches: tuple[int, ...] = ()
    # A lower rate at which our layer is timed too, and the gain over that which the row aims at.
    other_rate: float | None = None
    other_rate_target: float = 1.0


def depthwise(
    channels: int,
    size: int,
    kernel: int | tuple[int, ...],
    stride: int = 1,
    bias: bool = False,
    batches: tuple[int, int] = (CPU_BATCH, GPU_BATCH),
    rank: int = 2,
) -> Layer:
    return Layer(channels, channels, size, kernel, stride, channels, bias, batches=batches, rank=rank)


RESNET32 = (Layer(32, 32, 16, 3, batches=(128, 128)), Layer(64, 64, 8, 3, batches=(128, 128)))
RESNET50 = (Layer(256, 256, 14, 3), Layer(64, 64, 56, 3), Layer(128, 128, 28, 3), Layer(512, 512, 7, 3))
EFFICIENTNET_B0 = (
    depthwise(672, 14, 5),
    depthwise(144, 56, 3),
    depthwise(240, 28, 3, 2),
    depthwise(144, 56, 5, 2),
    depthwise(96, 112, 3, 2),
    depthwise(240, 28, 5),
    depthwise(480, 14, 3),
    depthwise(1152, 7, 5),
    depthwise(32, 112, 3),
    depthwise(480, 14, 5),
    depthwise(672, 14, 5, 2),
    depthwise(1152, 7, 3),
)
CONVNEXT_T = tuple(depthwise(c, size, 7, bias=True) for c, size in ((384, 14), (96, 56), (192, 28), (768, 7)))
# At the usual batch torch's convolution needs seconds a step on these.
REPLKNET_31B = tuple(
    depthwise(*shape, batches=(8, 32)) for shape in ((1024, 7, 13), (512, 14, 27), (256, 28, 29), (128, 56, 31))
)
MIXNET_M = (
    depthwise(480, 14, (3, 5, 7, 9)),
    depthwise(240, 28, (3, 5)),
    depthwise(240, 28, (3, 5, 7), 2),
    depthwise(1200, 7, (3, 5, 7, 9)),
    depthwise(192, 56, (3, 5, 7, 9), 2),
)
INCEPTION_V3_5X5 = Layer(48, 64, 35, 5)
OPENPOSE_7X7 = Layer(128, 128, 46, 7, bias=True, batches=(2, 16))
RESNET50_STRIDED = Layer(256, 256, 28, 3, 2)

ALEXNET_5X5 = Layer(64, 192, 27, 5, bias=True)
CONFORMER = tuple(depthwise(channels, 250, 31, bias=True, rank=1) for channels in (256, 512))
# Two stages each of a 3-D U-Net and of MedNeXt, on a patch of 64 voxels a side.
UNET_3D = tuple(Layer(c, c, size, 3, bias=True, batches=(2, 8), rank=3) for c, size in ((128, 16), (64, 32)))
MEDNEXT = tuple(depthwise(c, size, 5, bias=True, batches=(2, 8), rank=3) for c, size in ((128, 16), (64, 32)))

MODEL_TITLES = {
    "resnet32": "ResNet-32",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "efficientnet_b0": "EfficientNet-B0",
    "convnext_tiny": "ConvNeXt-T",
    "mixnet_m": "MixNet-M",
    "replknet_31b": "RepLKNet-31B",
    "conformer": "Conformer block",
}
ACCELERATED_MODELS = (
    *(Network(name, 224, (4, 32)) for name in ("resnet18", "convnext_tiny", "mixnet_m")),
    Network("replknet_31b", 224, (2, 16)),
    Network("conformer", 250, (8, 64), channels=256, rank=1),
)

ROWS = {
    "resnet32": Row("Dense 3x3 (ResNet-32)", RESNET32, 2.75, "2x eager, 1.3x graph replay"),
    "resnet50": Row("Dense 3x3 (ResNet-50)", RESNET50, 3, "the floor"),
    "dense5": Row("Dense 5x5 (Inception-v3, AlexNet)", (INCEPTION_V3_5X5, ALEXNET_5X5), 3.5, "the floor"),
    "dense": Row(
        "Dense 3x3 to 7x7, rate 0.5",
        (RESNET50_STRIDED, RESNET50[0], INCEPTION_V3_5X5, OPENPOSE_7X7),
        2.75,
        "1.4x from 256 filters",
        rate=0.5,
        other_rate=0.1,
    ),
    "efficientnet": Row("Depthwise 3x3 and 5x5 (EfficientNet-B0)", EFFICIENTNET_B0, 2.5, "1.5x"),
    "convnext": Row("Depthwise 7x7 (ConvNeXt-T)", CONVNEXT_T, 6, "3x"),
    "replknet": Row("Depthwise 13x13 to 31x31 (RepLKNet-31B)", REPLKNET_31B, 4, "5x"),
    "depthwise": Row(
        "Depthwise 7x7 to 29x29, rate 0.5",
        (*CONVNEXT_T[:2], REPLKNET_31B[0], REPLKNET_31B[2]),
        4,
        "3x",
        rate=0.5,
        other_rate=0.0,
        other_rate_target=1.25,
    ),
    "mixconv": Row("Mixed kernel sizes (MixNet-M)", MIXNET_M, 4.5, "3x"),
    "per-sample": Row("Radii per sample", (*RESNET32, RESNET50[0], CONVNEXT_T[0]), 3.25, "2x", per="sample"),
    "conformer": Row("1-D depthwise 31 (Conformer)", CONFORMER, 7, "the floor"),
    "unet3d": Row("3-D dense 3x3x3 (U-Net)", UNET_3D, 2.25, "the floor"),
    "mednext": Row("3-D depthwise 5x5x5 (MedNeXt)", MEDNEXT, 4.5, "the floor"),
}
ROWS |= {
    f"{name}-eval": replace(
        ROWS[name], cpu_target=2.5, gpu_target="the floor", via="accelerate", evaluation_batches=(1, 16)
    )
    for name in ("resnet32", "resnet50", "dense5", "efficientnet", "convnext", "replknet", "mixconv")
}
ROWS |= {
    "resnet32-step": Row("Training step of ResNet-32", (Network("resnet32", 32, (128, 128)),), 1.8, "1.3x"),
    "network-steps": Row(
        "Training steps after convert",
        tuple(Network(name, 224, (4, 32)) for name in ("convnext_tiny", "resnet50", "efficientnet_b0")),
        1.2,
        "above 1x",
    ),
    "accelerated-steps": Row("Training steps after accelerate", ACCELERATED_MODELS, 1, "above 1x", via="accelerate"),
    "accelerated-eval": Row(
        "Whole models in evaluation", ACCELERATED_MODELS, 1, "above 1x", via="accelerate", evaluation_batches=(1, 4)
    ),
}


@dataclass(frozen=True)
class HostPath:
    """One line of the table of host time. Its target is a share of the time of the path ``beside``, or else seconds."""

    title: str
    beside: str | None = None
    target: float | None = None


HOST_PATHS = {
    "mask": HostPath("Training step, `F.conv2d(x, w * mask)`"),
    "plain": HostPath("Training step, `nn.Conv2d`", "mask"),
    "triton": HostPath("Training step, `SDConv2d` on `triton`, to a driver that runs nothing", "mask", 0.7),
    "cpu": HostPath("Training step, `SDConv2d` on `cpu`", "mask", 0.6),
    "masked": HostPath("Training step, `SDConv2d` on `masked`", "mask", 1.05),
    "plain forward": HostPath("Forward pass, `nn.Conv2d`"),
    "accelerated forward": HostPath("Forward pass after `accelerate`, on `cpu`", "plain forward", 1),
    "scheduler": HostPath("`RateScheduler.step` for 30 layers", target=100e-6),
}
