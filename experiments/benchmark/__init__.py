"""Speed and memory, beside peers and beside targets. Run ``python -m experiments.benchmark``."""
