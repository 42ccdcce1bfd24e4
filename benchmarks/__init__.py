"""Benchmarks. Run them from the repository's root as modules: `python -m benchmarks.run --help`."""

import os

# PyTorch shares the GPU when Humming is timed.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
