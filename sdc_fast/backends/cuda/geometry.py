"""One pass of a problem as the kernels see it, and what a tiling of it must say. Mirrors csrc/cuda/common.cuh."""

import math
from typing import NamedTuple

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import ALIGNMENT, Pass, ceil_div, round_up

WARP = 32
# Four warps, one for each scheduler of a multiprocessor. Small blocks keep several resident, so that one's loads
# overlap the others' arithmetic.
THREADS = 128
# On every card from Maxwell on.
MULTIPROCESSOR_REGISTERS = 65536
# The widths of `size_class`, in 2-D and in 1-D. The last stands for all larger ones too.
MAP_CLASSES = (8, 16, 32)
ROW_CLASSES = (128, 1024)


def resident_blocks(threads: int, registers: int) -> int:
    """Return how many blocks fit a multiprocessor if a thread needs ``registers``, counting to 1024 threads at most."""
    per_scheduler = ceil_div(threads, 4 * WARP) * 4 * WARP
    return max(1, min(MULTIPROCESSOR_REGISTERS // (per_scheduler * round_up(registers, 8)), 1024 // per_scheduler))


class Axis(NamedTuple):
    source: int
    target: int
    size: int
    stride: int
    padding: int
    dilation: int
    transposed: bool
    # False if ``source`` and ``target`` are only typical, and the kernel learns the real sizes at run time.
    fixed: bool = True

    def is_spanned_by(self, length: int) -> bool:
        """Say whether one tile of this length is known to cover the target."""
        return self.fixed and length >= self.target

    def allows(self, length: int) -> bool:
        """Say whether all tiles of this length meet the same taps."""
        return self.is_spanned_by(length) or length % self.period == 0

    def clip(self, length: int) -> int:
        """Return the most source positions that a run of this length can hold."""
        return min(length, self.source) if self.fixed else length

    @property
    def period(self) -> int:
        """Targets that lie this far apart meet the same taps."""
        return self.stride if self.transposed else 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation

    def shift(self, steps: int) -> int:
        return steps // self.stride if self.transposed else steps * self.stride

    def lowest(self, at: int) -> int:
        if self.transposed:
            return ceil_div(at + self.padding - self.reach, self.stride)
        return at * self.stride - self.padding

    def highest(self, at: int) -> int:
        return (at + self.padding) // self.stride if self.transposed else self.lowest(at) + self.reach

    def span(self, steps: int) -> int:
        """Return the most source positions that ``steps`` neighbouring targets can span, padding included."""
        if self.transposed:
            return (steps - 1 + self.reach) // self.stride + 1
        return (steps - 1) * self.stride + self.reach + 1


class View(NamedTuple):
    rows: Axis
    columns: Axis
    groups: int
    sources: int  # Channels in a group of the source.
    targets: int
    # The batch, rounded up to a power of two so that near sizes share their compiled kernels.
    batch: int
    element_bytes: int
    channels_last: bool
    # The most pixels of a row that can move at once, in the source and in the target.
    vectors: tuple[int, int]

    @property
    def is_depthwise_nhwc(self) -> bool:
        return self.channels_last and self.sources == self.targets == 1

    @property
    def is_one_dimensional(self) -> bool:
        return self.rows.source == self.rows.target == self.rows.size == 1

    @property
    def taps(self) -> int:
        return self.rows.size * self.columns.size


def view(problem: Problem, which: Pass) -> View:
    transposed = which == Pass.INPUT_GRADIENT
    order = -1 if transposed else 1
    source, target = (problem.in_size, problem.out_size)[::order]
    sources, targets = (problem.group_channels, problem.group_filters)[::order]
    settings = zip(source, target, problem.kernel_size, problem.stride, problem.padding, problem.dilation, strict=True)
    rows, columns = (Axis._make((*values, transposed, True)) for values in settings)
    batch = 1 << max(0, problem.batch - 1).bit_length()
    element_bytes, last = problem.dtype.itemsize, problem.channels_last
    most = 1 if last else ALIGNMENT // element_bytes
    vectors = math.gcd(most, columns.source), math.gcd(most, columns.target)
    return View(rows, columns, problem.groups, sources, targets, batch, element_bytes, last, vectors)


def size_class(seen: View) -> View:
    """Return a typical view for all problems that differ from this one in batch and image size.

    There are a few classes, so that small maps do not get large tiles, and rows of 4n pixels still move in vectors.
    """
    flat, widths = seen.is_one_dimensional, ROW_CLASSES if seen.is_one_dimensional else MAP_CLASSES
    width = next((width for width in widths if seen.columns.target <= width), widths[-1])

    def typical(axis: Axis) -> Axis:
        return axis._replace(source=axis.span(width), target=width, fixed=False)

    source_vector, target_vector = (4 if vector >= 4 else 1 for vector in seen.vectors)
    return seen._replace(
        rows=seen.rows if flat else typical(seen.rows),
        columns=typical(seen.columns),
        batch=(widths[-1] // width) ** (1 if flat else 2),
        vectors=(source_vector, target_vector),
    )


class Tiling(NamedTuple):
    """A kernel's own constants, and how its work is cut up."""

    kernel: str
    constants: dict[str, int]
    # The samples, rows and columns of the target that a block takes at once.
    tile: tuple[int, int, int]
    # How many blocks cover all channels of one tile.
    channel_blocks: int
    # For kernels whose blocks walk over many tiles: how many tiles a block works on side by side; what starting and
    # ending a block costs, in tiles; and how many terms a tile adds to one thread's sum.
    workers: int = 1
    overhead: float = 0.0
    terms: int = 0
    # An estimate of all the threads' instructions, to compare tilings of one kernel by.
    cost: float = 0.0
    # The kernel learns the sizes of the maps at run time.
    any_size: bool = False
