"""What each size of run measures: lists of cases, made from the workloads."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmarks.cases import workloads
from benchmarks.cases.workloads import ROWS, Layer, Network, depthwise
from benchmarks.options import MODES, PRECISIONS

# Seconds of rounds for a case, which runs at least `MIN_ROUNDS` however long they take.
SECONDS = {"quick": 0.7, "full": 1.2, "gpu": 0.3, "surface": 0.25}
MIN_ROUNDS = 3
SURFACE_ROWS = ("small", "large")


@dataclass(frozen=True)
class Case:
    """One comparison of our layer with its baselines, in both layouts."""

    row: str
    shape: Layer | Network
    batch: int
    rate: float = 0.1
    per: str = "filter"
    mode: str = "eager"
    precision: str = "float32"
    # "layer" draws radii, as after `convert`. "functional" is `conv2d` on chosen radii, and "radius" `RadiusConv2d`.
    # "accelerate" keeps the whole kernel, and "subclass" does so on a layer that has a `forward` of its own.
    via: str = "layer"
    # Half of each map is empty, and the rest has passed a ReLU.
    sparse: bool = False
    training: bool = True
    gradients: bool = True
    threads: int | None = None
    # How many of its row's shapes, and batches in evaluation, come before it.
    position: int = 0

    @property
    def masks(self) -> bool:
        """Whether any tap is left out."""
        return self.via in ("functional", "radius") or (self.via == "layer" and self.training)

    @property
    def layouts(self) -> tuple[str, ...]:
        """torch has no channels-last layout for one axis."""
        return ("NCHW", "NHWC") if self.shape.rank > 1 else ("NCHW",)

    @property
    def label(self) -> str:
        """The shape, and whatever is not as usual."""
        unusual = {
            f"rate {self.rate}": self.rate != 0.1,
            f"per {self.per}": self.per != "filter",
            self.via: self.via != "layer",
            "sparse": self.sparse,
            "eval": not self.training,
            "no_grad": not self.gradients,
            f"threads {self.threads}": self.threads is not None,
        }
        return ", ".join([f"{self.shape} n{self.batch}", *(words for words, applies in unusual.items() if applies)])

    def __str__(self) -> str:
        return f"{self.row}: {self.label}, {self.mode}, {self.precision}"


def plan(
    size: str,
    gpu: bool,
    threads: int,
    rows: Sequence[str] = (),
    modes: Sequence[str] = (),
    precisions: Sequence[str] = (),
    tiny: bool = False,
) -> list[Case]:
    """List the cases in running order. Empty ``rows``, ``modes`` and ``precisions`` mean the size's own."""
    if size == "surface":
        cases = [
            case
            for case in _surface(gpu)
            if case.mode in (modes or MODES) and case.precision in (precisions or PRECISIONS)
        ]
    else:
        everything = size == "gpu" or (gpu and size == "full")
        modes = modes or (MODES if everything else MODES[:1])
        precisions = precisions or (("bfloat16", "float32", "tf32") if everything else ("float32",))
        cases = list(_table(size, gpu, modes, precisions))
        if size != "quick":
            cases += _studies(gpu, threads)
    if not cases:
        raise ValueError(f"the {size} run has no case in these modes and precisions")
    names = {case.row for case in cases}
    if not names.issuperset(rows):
        raise ValueError(f"the {size} run has the rows {', '.join(sorted(names))}; got {', '.join(rows)}")
    cases = [case for case in cases if not rows or case.row in rows]
    if size == "gpu":
        cases.sort(key=_urgency)
    unique: dict[str, Case] = {}
    for case in map(_shrunk, cases) if tiny else cases:
        unique.setdefault(str(case), case)
    return list(unique.values())


def _table(size: str, gpu: bool, modes: Sequence[str], precisions: Sequence[str]) -> Iterator[Case]:
    for name, row in ROWS.items():
        if size == "quick" and isinstance(row.shapes[0], Network) and name != "resnet32-step":
            continue
        shapes, training = row.shapes[:1] if size == "quick" else row.shapes, not row.evaluation_batches
        for (index, shape), mode, precision in itertools.product(enumerate(shapes), modes, precisions):
            # Whole models run in mixed precision, with float32 weights.
            if isinstance(shape, Network) and precision in ("bfloat16", "float16"):
                precision = f"autocast-{precision}"
            settings = (row.rate, row.per, mode, precision, row.via)
            for position, batch in enumerate(row.evaluation_batches or [shape.batches[gpu]], index):
                yield Case(name, shape, batch, *settings, training=training, gradients=training, position=position)


def _studies(gpu: bool, threads: int) -> Iterator[Case]:
    batch = 64 if gpu else 8
    dense, convnext = workloads.RESNET50[0], workloads.CONVNEXT_T[0]
    for shape in (dense, workloads.INCEPTION_V3_5X5, convnext):
        for rate in (0.0, 0.1, 0.3, 0.5, 0.7, 0.9):
            yield Case("rate", shape, batch, rate)
    for kernel in (3, 5, 7, 9):
        yield Case("kernel", Layer(64, 64, 14, kernel), batch)
    for kernel in (3, 5, 7, 9, 13, 21, 31):
        yield Case("kernel", depthwise(64, 28, kernel), batch // 2)
    small = (workloads.RESNET32[0], workloads.CONVNEXT_T[-1])
    for shape in small:
        usual = shape.batches[gpu]
        yield Case("memory", shape, usual)
        yield Case("memory", shape, 10 * usual)
        yield Case("memory", replace(shape, size=round(shape.size * 10**0.5)), usual)
    if not gpu:
        large_images = (Layer(64, 64, 112, 3), depthwise(96, 112, 7))
        for shape, samples in ((dense, batch), (convnext, batch), *((shape, 1) for shape in large_images)):
            for count in sorted({1, min(2, threads), threads}):
                yield Case("threads", shape, samples, threads=count)


def _surface(gpu: bool) -> Iterator[Case]:
    """Change one thing at a time about a training step, on shapes that no row has."""
    large = 48 if gpu else 6
    bases = (
        ("small", Layer(12, 20, 9, 3, bias=True), 2),
        ("small", depthwise(20, 11, 5, bias=True), 2),
        ("large", Layer(72, 88, 26, 3), large),
        ("large", depthwise(136, 26, 5), large),
    )
    compiled = []
    for row, shape, batch in bases:
        case = Case(row, shape, batch)
        yield from (replace(case, batch=1), replace(case, sparse=True), replace(case, gradients=False))
        for via in ("layer", "functional", "radius", "accelerate", "subclass"):
            yield from (replace(case, via=via), replace(case, via=via, training=False, gradients=False))
        yield from (replace(case, training=False, via=via) for via in ("layer", "accelerate"))
        for rank, size in ((1, shape.size**2), (3, shape.size // 2)):
            other = replace(case, shape=replace(shape, rank=rank, size=size), batch=max(batch // rank, 1))
            yield from (other, replace(other, via="functional"), replace(other, per="sample"))
            yield replace(other, via="accelerate", training=False, gradients=False)
        yield from (replace(case, per=per) for per in ("sample", "connection"))
        for precision in PRECISIONS[1 if gpu else 2 :]:
            # Most processors have no 16-bit convolution, and take far longer over it.
            yield replace(case, precision=precision, batch=batch if gpu else 2)
        changed = [replace(shape, padding_mode=mode) for mode in ("reflect", "replicate", "circular")]
        changed += [replace(shape, dilation=2), replace(shape, stride=2)]
        changed.append(replace(shape, groups=4) if shape.groups == 1 else replace(shape, kernel=(3, 5, 7)))
        yield from (replace(case, shape=other) for other in changed)
        if shape.groups > 1:
            yield replace(case, shape=changed[-1], training=False, gradients=False)
        compiled.append(replace(case, mode="compiled"))
    yield from (compiled[0], compiled[-1], replace(compiled[1], via="functional"))
    yield replace(compiled[2], via="accelerate", training=False, gradients=False)


def is_essential(case: Case) -> bool:
    """Say whether the GPU command's ten minutes must cover the case: a row's first shape, eager or captured."""
    return case.row in ROWS and case.position == 0 and case.mode != "compiled"


def _urgency(case: Case) -> tuple[int, ...]:
    """Order a run that may be cut short. A whole model has many layers to tune, and takes long to compile."""
    if case.row not in ROWS:
        return (1, 2)
    costly = isinstance(case.shape, Network) and case.row != "resnet32-step"
    if is_essential(case):
        return (0, costly, case.precision == "tf32")
    compiled = case.mode == "compiled"
    return (1, min(case.position, 3) + 3 * costly + 4 * (compiled and isinstance(case.shape, Network)), compiled)


def _shrunk(case: Case) -> Case:
    """Keep a case's kind and make it as small as can be, to rehearse a run."""
    shape = case.shape
    if isinstance(shape, Network):
        shape = replace(shape, size=32)
    else:
        groups = 8 if shape.groups == shape.channels else shape.groups
        shape = replace(shape, channels=8, filters=8, size=8 if shape.rank < 3 else 4, groups=groups)
    return replace(case, shape=shape, batch=min(case.batch, 2))
