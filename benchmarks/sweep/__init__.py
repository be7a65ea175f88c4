"""Random CPU layers: the check on the rule in sdc_fast/backends/cpu/rule.py, and the fit of its prices."""
