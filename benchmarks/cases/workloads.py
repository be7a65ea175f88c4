"""The shapes, from real networks at their usual resolution, and the speed-up that each row aims at."""

from dataclasses import dataclass

CPU_BATCH, GPU_BATCH = 32, 128


@dataclass(frozen=True)
class Layer:
    """A square convolution, padded to keep its size. A tuple of kernel sizes is a MixConv."""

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

    @property
    def kernels(self) -> tuple[int, ...]:
        return (self.kernel,) if isinstance(self.kernel, int) else self.kernel

    @property
    def out_size(self) -> int:
        return (self.size - 1) // self.stride + 1

    def __str__(self) -> str:
        depthwise = self.groups == self.channels == self.filters
        words = [f"{self.channels}dw" if depthwise else f"{self.channels}>{self.filters}", f"{self.size}x{self.size}"]
        words.append("k" + ",".join(map(str, self.kernels)))
        extras = {"s": self.stride, "d": self.dilation, "g": 1 if depthwise else self.groups}
        words += [f"{letter}{value}" for letter, value in extras.items() if value > 1]
        return " ".join(words if self.padding_mode == "zeros" else [*words, self.padding_mode])


@dataclass(frozen=True)
class Network:
    """A whole model: the paper's ``resnet32``, or a name in torchvision."""

    name: str
    size: int
    batches: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} {self.size}x{self.size}"


@dataclass(frozen=True)
class Row:
    """Shapes that share a target. The first stands for the row when time is short."""

    title: str
    shapes: tuple[Layer | Network, ...]
    cpu_target: float
    gpu_target: str
    rate: float = 0.1
    per: str = "filter"


def depthwise(
    channels: int,
    size: int,
    kernel: int | tuple[int, ...],
    stride: int = 1,
    bias: bool = False,
    batches: tuple[int, int] = (CPU_BATCH, GPU_BATCH),
) -> Layer:
    return Layer(channels, channels, size, kernel, stride, channels, bias, batches=batches)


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
# At the usual batch the baseline needs seconds a step on these.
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

ROWS = {
    "resnet32": Row("ResNet-32, stages 2 and 3", RESNET32, 2, "2x eager, 1.3x graph replay"),
    "resnet50": Row("ResNet-50, 3x3 at stride 1", RESNET50, 2, "the floor"),
    "dense": Row(
        "Dense 3x3 to 7x7, rate 0.5",
        (RESNET50_STRIDED, RESNET50[0], INCEPTION_V3_5X5, OPENPOSE_7X7),
        1.5,
        "1.4x from 256 filters",
        rate=0.5,
    ),
    "efficientnet": Row("Depthwise 3x3 and 5x5 (EfficientNet-B0)", EFFICIENTNET_B0, 2.5, "1.5x"),
    "convnext": Row("Depthwise 7x7 (ConvNeXt-T)", CONVNEXT_T, 5, "3x"),
    "replknet": Row("Depthwise 13x13 to 31x31 (RepLKNet-31B)", REPLKNET_31B, 10, "5x"),
    "mixconv": Row("MixConv2d against timm (MixNet-M)", MIXNET_M, 3, "3x"),
    "per-sample": Row("Radii per sample", (*RESNET32, RESNET50[0], CONVNEXT_T[0]), 2, "2x", per="sample"),
    "resnet32-step": Row("Training step of ResNet-32", (Network("resnet32", 32, (128, 128)),), 1.4, "1.3x"),
    "network-steps": Row(
        "Training steps of ResNet-50, EfficientNet-B0, ConvNeXt-T",
        tuple(Network(name, 224, (4, 32)) for name in ("resnet50", "efficientnet_b0", "convnext_tiny")),
        1,
        "above 1x",
    ),
}
