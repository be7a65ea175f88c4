"""A convolution in which every filter has its own radius."""

from sdc_fast import reference
from sdc_fast.functional import conv2d
from sdc_fast.rings import expected_weight, sample_radius

__all__ = ["conv2d", "expected_weight", "reference", "sample_radius"]
