"""A convolution in which every filter has its own radius."""

from sdc_fast import reference, schedules
from sdc_fast._core import ops  # noqa: F401 (importing it registers the operators)
from sdc_fast._dispatch.explain import explain
from sdc_fast.functional import conv1d, conv2d, conv3d
from sdc_fast.nn.convert import accelerate, convert, revert
from sdc_fast.nn.expectation import expected_activation
from sdc_fast.nn.mixconv import MixConv2d
from sdc_fast.nn.radiusconv import RadiusConv2d
from sdc_fast.nn.sampling import sampling
from sdc_fast.nn.scheduler import RateScheduler
from sdc_fast.nn.sdconv import SDConv1d, SDConv2d, SDConv3d
from sdc_fast.nn.summary import summary
from sdc_fast.rings import expected_weight, sample_radius

__version__ = "0.2.4"

__all__ = [
    "MixConv2d",
    "RadiusConv2d",
    "RateScheduler",
    "SDConv1d",
    "SDConv2d",
    "SDConv3d",
    "accelerate",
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
