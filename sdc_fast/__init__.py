"""A convolution in which every filter has its own radius."""

from sdc_fast import reference, schedules
from sdc_fast._core import ops  # noqa: F401 (importing it registers the operators)
from sdc_fast._dispatch.explain import explain
from sdc_fast.functional import conv1d, conv2d, conv3d
from sdc_fast.nn.convert import convert, revert, summary
from sdc_fast.nn.expectation import expected_activation
from sdc_fast.nn.mixconv import MixConv2d
from sdc_fast.nn.sampling import sampling
from sdc_fast.nn.scheduler import RateScheduler
from sdc_fast.nn.sdconv import SDConv2d
from sdc_fast.rings import expected_weight, sample_radius

__version__ = "0.1.0"

__all__ = [
    "MixConv2d",
    "RateScheduler",
    "SDConv2d",
    "conv1d",
    "conv2d",
    "conv3d",
    "convert",
    "expected_activation",
    "expected_weight",
    "explain",
    "reference",
    "revert",
    "sample_radius",
    "sampling",
    "schedules",
    "summary",
]
