"""Lay out a box of pixels in shared memory so that the lanes of a warp read different banks."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sdc_fast.backends.base import round_up
from sdc_fast.backends.cuda.geometry import WARP

Lanes = Sequence[tuple[int, int, int, int]]  # The channel, sample, row and column at which each thread reads.

# The most padding that is tried after a row, and again after a pair of rows, in vectors.
MAX_PADDING = 3
# Enough for every layout of 4-float vectors. Trying all those of single floats could take a quarter of a second.
MAX_TRIES = 400


class Box(NamedTuple):
    """A box in shared memory; see `Box` in direct.cuh."""

    rows: int
    columns: int
    vector: int
    aligned: int
    left: int = 0
    window: int = 0

    def floats(self, samples: int) -> int:
        """Return one channel's size, with the padding that `layout` may always add."""
        return samples * (self.rows * (self.columns + self.aligned) + WARP // 2) + WARP // 2

    def fetches(self, samples: int) -> int:
        return samples * self.rows * self.columns // self.vector


class Layout(NamedTuple):
    """The distances between a box's channels, samples and rows, and the gap after each pair of rows, in floats.

    No row pitch alone separates lanes that are two rows apart, as under a stride of 2, or that lie two to a row and
    an even number of vectors apart. The gap does.
    """

    channel_pitch: int
    sample_pitch: int
    row_pitch: int
    pair_gap: int

    def constants(self, name: str) -> dict[str, int]:
        return {f"{name}_{field.upper()}": value for field, value in self._asdict().items()}


def conflicts(layout: Layout, aligned: int, lanes: Lanes) -> int:
    """Count the extra trips to the 32 banks when each lane reads ``aligned`` floats, in its own row and in the next."""
    channel_pitch, sample_pitch, row_pitch, pair_gap = layout
    together = WARP // aligned  # Lanes whose vectors are served in one trip, if they lie on different banks.
    extra = 0
    for down in (0, 1):
        places = [
            (channel * channel_pitch + sample * sample_pitch + row * row_pitch + (row + down) // 2 * pair_gap + column)
            // aligned
            for channel, sample, row, column in lanes
        ]
        for start in range(0, len(places), together):
            banks = collections.Counter(place % together for place in set(places[start : start + together]))
            extra += max(banks.values()) - 1
    return extra


def layout(box: Box, samples: int, lanes: Lanes, spare: int) -> Layout:
    """Return the layout with the fewest conflicts, where a channel may take ``spare`` floats beyond `Box.floats`."""
    fitting = (each for each in _layouts(box, samples, lanes) if each.channel_pitch <= box.floats(samples) + spare)
    tried = {}
    # A gap costs an instruction for each row that is read, so those layouts come last.
    for each in sorted(fitting, key=lambda each: (each.pair_gap > 0, each))[:MAX_TRIES]:
        tried[each] = conflicts(each, box.aligned, lanes)
        if tried[each] == 0:
            break
    return min(tried, key=tried.__getitem__)


def _layouts(box: Box, samples: int, lanes: Lanes) -> Iterator[Layout]:
    unit = box.aligned
    by_channel, by_sample, by_row, _ = map(any, zip(*lanes, strict=True))

    def padded(size: int, most: int) -> range:
        return range(round_up(size, unit), round_up(size, unit) + most + 1, unit)

    for row in padded(box.columns, by_row * MAX_PADDING * unit):
        for gap in padded(0, by_row * MAX_PADDING * unit):
            for sample in padded(box.rows * row + (box.rows - 1) // 2 * gap, by_sample * (WARP - unit)):
                # An odd channel pitch also serves channels-last staging, where neighbouring lanes write neighbouring
                # channels.
                for channel in padded((samples * sample // unit | 1) * unit, by_channel * WARP // 2)[::2]:
                    yield Layout(channel, sample, row, gap)
