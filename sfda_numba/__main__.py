"""``python -m sfda_numba`` compiles the kernels and checks them."""

import sys

from ._check.command import main

if __name__ == "__main__":
    sys.exit(main())
