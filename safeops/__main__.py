"""`python -m safeops`."""

import sys

from safeops._cli import main

if __name__ == "__main__":
    sys.exit(main())
