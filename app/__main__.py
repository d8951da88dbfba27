"""`python -m app` is the `berth` command."""

import sys

from .cli import main

sys.exit(main())
