"""`python -m tessera_tvm` is the `tessera` command."""

import sys

from tessera_tvm.cli import main

if __name__ == "__main__":
    sys.exit(main())
