"""The backends, and the choice among them."""

from sdc_fast.backends.explanation import explain
from sdc_fast.backends.selection import check_name, select

__all__ = ["check_name", "explain", "select"]
