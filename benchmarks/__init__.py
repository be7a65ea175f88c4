"""Speed and memory against mask-based convolution. Run ``python -m benchmarks --help``."""
