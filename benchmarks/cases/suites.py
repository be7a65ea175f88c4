"""What each size of run measures: lists of cases, made from the workloads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmarks.cases import workloads
from benchmarks.cases.workloads import ROWS, Layer, Network, depthwise
from benchmarks.options import MODES, PRECISIONS

# Seconds of rounds for a case, which runs at least `MIN_ROUNDS` however long they take.
SECONDS = {"quick": 1.0, "full": 2.0, "gpu": 0.5, "surface": 0.3}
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
    functional: bool = False
    training: bool = True
    gradients: bool = True
    threads: int | None = None

    @property
    def label(self) -> str:
        """The shape, and whatever is not as usual."""
        unusual = {
            f"rate {self.rate}": self.rate != 0.1,
            f"per {self.per}": self.per != "filter",
            "functional": self.functional,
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
    names = {case.row for case in cases}
    if not names.issuperset(rows):
        raise ValueError(f"the {size} run has the rows {', '.join(sorted(names))}; got {', '.join(rows)}")
    cases = [case for case in cases if not rows or case.row in rows]
    if size == "gpu":
        cases.sort(key=_urgency)
    return list({str(case): case for case in (map(_shrunk, cases) if tiny else cases)}.values())


def _table(size: str, gpu: bool, modes: Sequence[str], precisions: Sequence[str]) -> Iterator[Case]:
    for name, row in ROWS.items():
        if size == "quick" and name == "network-steps":
            continue
        for shape in row.shapes[:1] if size == "quick" else row.shapes:
            for mode in modes:
                for precision in precisions:
                    # Whole models train in mixed precision, with float32 weights.
                    mixed = isinstance(shape, Network) and precision in ("bfloat16", "float16")
                    used = f"autocast-{precision}" if mixed else precision
                    yield Case(name, shape, shape.batches[gpu], row.rate, row.per, mode, used)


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
        yield from (case, replace(case, batch=1), replace(case, functional=True))
        yield from (replace(case, gradients=False), replace(case, functional=True, gradients=False))
        yield from (replace(case, training=False), replace(case, training=False, gradients=False))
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
    yield from compiled
    yield replace(compiled[0], functional=True)
    yield replace(compiled[-1], gradients=False)


def _urgency(case: Case) -> tuple[int, int]:
    """Order a run that may be cut short: every row's first shape before any second one, the cheap modes first."""
    if case.row not in ROWS:
        return 3, 0
    position = ROWS[case.row].shapes.index(case.shape)
    # A whole model has many layers to tune and to compile.
    costs = (case.row == "network-steps") * 4 + (case.mode == "compiled") * (1 + 3 * isinstance(case.shape, Network))
    return 2 * min(position, 2) + costs + (case.precision == "tf32"), MODES.index(case.mode)


def _shrunk(case: Case) -> Case:
    """Keep a case's kind and make it as small as can be, to rehearse a run."""
    shape = case.shape
    if isinstance(shape, Network):
        shape = replace(shape, size=32)
    else:
        groups = 8 if shape.groups == shape.channels else shape.groups
        shape = replace(shape, channels=8, filters=8, size=8, groups=groups)
    return replace(case, shape=shape, batch=min(case.batch, 2))
