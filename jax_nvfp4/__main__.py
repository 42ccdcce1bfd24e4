"""`python -m jax_nvfp4`."""

import sys

from jax_nvfp4.cli import main

sys.exit(main())
