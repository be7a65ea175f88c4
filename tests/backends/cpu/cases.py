"""Cases that between them reach each path of the kernels."""

import torch

from tests.harness import Case

LAST = {"layout": "channels_last", "weight_layout": "channels_last"}
DENSE = Case(channels=19, filters=37, size=(9, 14), scale=True)
DEPTHWISE = Case(channels=35, filters=35, groups=35, size=(9, 21), scale=True)
NARROW = Case(channels=6, filters=14, groups=2, size=(9, 21), scale=True)
VOLUME = Case(rank=3, channels=3, filters=5, size=(4, 5, 6), scale=True)
STEM = VOLUME.but(channels=2, filters=42, size=(5, 6, 7))
DEPTHWISE_VOLUME = VOLUME.but(channels=19, filters=19, groups=19)
SEQUENCE = Case(rank=1, channels=3, filters=3, groups=3, size=150, kernel=37, padding=18, scale=True)

SEQUENCES = [
    SEQUENCE,
    SEQUENCE.but(batch=1, size=1030, kernel=6, dilation=4, padding=41, dtype=torch.bfloat16),  # Tiles, wide padding.
]

VOLUMES = [
    VOLUME,  # Samples share their calls.
    VOLUME.but(batch=3, size=(4, 3, 3), padding=(0, 1, 2), radius=0.5),  # And their regions, with no slices of padding.
    VOLUME.but(stride=(2, 1, 2), size=(7, 3, 4), layout="strided", dtype=torch.float16),
    VOLUME.but(batch=1, **LAST),  # One call writes to the result itself.
    VOLUME.but(batch=3, per="sample", kernel=(2, 1, 3), padding=(3, 0, 1)),  # Chunks, and slices of nothing but bias.
    VOLUME.but(channels=20, filters=34, size=(5, 3, 4), stride=(3, 1, 2), dilation=(2, 1, 1), dtype=torch.bfloat16),
    STEM.but(per="sample", dtype=torch.bfloat16),  # Depth taps are stacked.
    DEPTHWISE_VOLUME.but(size=(9, 2, 5)),  # Staged slices move.
    DEPTHWISE_VOLUME.but(stride=(2, 1, 2), **LAST),  # Slices stay in place, and blocks overlap.
    DEPTHWISE_VOLUME.but(
        kernel=(5, 2, 3), stride=(3, 1, 2), padding=(5, 1, 1), per="sample", dtype=torch.float16, **LAST
    ),
]

CASES = [
    *SEQUENCES,
    *VOLUMES,
    DENSE,
    DENSE.but(channels=32, filters=48, radius=1, **LAST),  # Used in place.
    DENSE.but(channels=48, filters=40, radius=0.9, **LAST),  # Sorted, by shuffles.
    DENSE.but(kernel=5, padding=(0, 6), gradient_layout="expanded"),
    DENSE.but(kernel=(2, 4), stride=(3, 2), dilation=(2, 3), layout="strided"),
    DENSE.but(channels=38, filters=18, groups=2, per="connection"),
    DENSE.but(batch=3, per="sample", **LAST),
    DENSE.but(kernel=5, padding=2, size=5, per="sample"),
    DENSE.but(dtype=torch.bfloat16, stride=2),
    DENSE.but(dtype=torch.bfloat16, batch=3, channels=6, filters=14, radius=1, **LAST),  # Pairs, where they lie.
    DENSE.but(dtype=torch.bfloat16, channels=10, filters=70, groups=2, kernel=5, radius=0.5, **LAST),  # Odd pairs.
    DENSE.but(dtype=torch.bfloat16, channels=7, filters=9, size=(3, 2), layout="strided", gradient_layout="expanded"),
    DENSE.but(dtype=torch.bfloat16, batch=3, per="sample", kernel=5, size=(3, 4)),  # Halves of pairs are dropped.
    DENSE.but(dtype=torch.float16, **LAST),
    DENSE.but(batch=1, channels=300, filters=5, size=3),  # Sums of several runs.
    DENSE.but(batch=1, channels=5, filters=300, size=3),
    DENSE.but(batch=5, channels=2, filters=3, size=(40, 70)),  # Many regions, and split sums.
    DENSE.but(radius=-1),
    DENSE.but(channels=5, kernel=7, padding=(3, 8)),
    DENSE.but(size=(1, 50), kernel=(1, 3), padding=(0, 1), per="sample", dtype=torch.bfloat16),
    DENSE.but(size=(1, 2), kernel=(1, 2), padding=(0, 1), batch=3, per="sample"),  # Planes of two and three pixels.
    DENSE.but(kernel=2, per="sample", size=(6, 52), dtype=torch.float16),
    DENSE.but(kernel=4, padding=(1, 2), per="sample", size=5),
    DENSE.but(kernel=(1, 11), padding=(0, 5), size=(2, 20), **LAST),
    DENSE.but(kernel=(7, 1), padding=(3, 1), **LAST),
    DENSE.but(dilation=(2, 5), padding=(4, 5)),  # Sheets of several sizes.
    DENSE.but(channels=4, filters=5, size=(3, 900), dilation=(2, 400), padding=(2, 399)),  # Taps in separate stretches.
    DENSE.but(batch=20, channels=16, filters=16, size=(15, 16), per="sample"),  # Both gradients in one task.
    DENSE.but(batch=1, channels=140, filters=140, size=5, radius=0.5, **LAST),  # Blocks of the weight gradient.
    DENSE.but(batch=1, channels=5, filters=300, size=3, radius=0.5, **LAST),  # Live filters are picked, piece by piece.
    DENSE.but(batch=6, channels=3, filters=20, size=30, radius=0.5, **LAST),  # And for sums over several regions.
    DENSE.but(channels=32, filters=2, radius=1, **LAST),  # Dot products, in place.
    DENSE.but(channels=96, filters=34, groups=2, kernel=(2, 5), dilation=2, padding=(4, 0)),  # A transposed gradient.
    DENSE.but(channels=3, filters=21, stride=2),  # Those of the input gradient. The weight gradient joins its taps.
    DENSE.but(channels=2, filters=21, padding=0, per="sample", **LAST),  # Joined taps that need no copy.
    DENSE.but(channels=70, filters=21, size=5, radius=1, **LAST),  # Several sums go into a partial vector, in place.
    DENSE.but(batch=1, size=(7, 8)),  # Four tiles, whose weights are transformed in the product.
    NARROW.but(kernel=(2, 5), stride=(3, 2), padding=(1, 4)),  # Gathered pixels, and phases with no taps.
    NARROW.but(channels=2, filters=3, groups=1, stride=2, dtype=torch.bfloat16, **LAST),  # Interleaved pixels.
    NARROW.but(channels=69, filters=46, groups=23, batch=3, per="sample", **LAST),  # Squares, in several bundles.
    NARROW.but(batch=1, size=(50, 70), dilation=(20, 30), padding=(20, 3), per="connection"),  # Bands, and regions.
    DEPTHWISE,
    DEPTHWISE.but(**LAST),
    DEPTHWISE.but(stride=2, size=(10, 28), kernel=5, padding=2, **LAST),
    DEPTHWISE.but(kernel=7, padding=3, size=7, dtype=torch.bfloat16),
    DEPTHWISE.but(kernel=13, padding=6, size=(5, 17), dtype=torch.float16, **LAST),
    DEPTHWISE.but(kernel=(4, 2), stride=3, dilation=2, per="sample"),
    DEPTHWISE.but(channels=70, filters=70, groups=70, kernel=(5, 6), stride=(5, 7), **LAST),  # Scattered, overlapping.
    DEPTHWISE.but(kernel=5, padding=2, stride=2, size=4, radius=(2,) * 16 + (1,) * 16 + (2,), **LAST),  # In windows.
    DEPTHWISE.but(channels=18, filters=27, groups=9, stride=6, dilation=2, dtype=torch.float16, per="sample"),
    DEPTHWISE.but(channels=128, filters=128, groups=128, kernel=4, stride=4, **LAST),  # Gathered.
    DEPTHWISE.but(channels=27, filters=18, groups=9, per="connection"),
    DEPTHWISE.but(batch=1, channels=3, filters=3, groups=3, size=(40, 700)),  # Regions narrower than a row.
]
