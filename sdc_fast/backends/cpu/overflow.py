"""Keeps a result finite wherever its true value is, which no one order of summing does near float32's largest number.

The kernels report the processor's overflow flag, so ordinary data pays nothing for this.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sdc_fast.backends.cpu import depthwise, volumes

# Leaves room for a sum of 2^32 of the largest numbers. What it rounds away is nothing beside a sum that overflowed.
_SHRINK = 2.0**-32

Results = Sequence[Tensor | None]


def mend(results: Results, variant: str, redo: Callable[[str, float], Results]) -> None:
    """Replace in place the elements that are not finite: from a direct sum, and failing that from a scaled one.

    ``redo(variant, factor)`` runs the pass again, on operands that make its results ``factor`` times as large.
    """
    exact = variant if variant == volumes.DEPTHWISE else "depthwise" if variant in depthwise.ALGORITHMS else "direct"
    for factor in (_SHRINK,) if variant == exact else (1.0, _SHRINK):
        # Sums of float16 products cannot overflow float32. Only their last rounding can, and that is right.
        finite = [None if t is None or t.dtype == torch.float16 else t.isfinite() for t in results]
        if all(mask is None or mask.all() for mask in finite):
            return
        for result, mask, again in zip(results, finite, redo(exact, factor), strict=True):
            if result is not None and mask is not None and again is not None:
                # A NaN among the operands may reach further in the second algorithm than it did in the first.
                torch.where(mask | again.isnan(), result, again / factor, out=result)
