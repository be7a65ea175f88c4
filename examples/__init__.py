"""Programs that use sdc_fast. Run them from the repository root with ``python -m``."""
