"""`python -m app` is the `berth` command."""

import sys

from berth.cli import main  # by that name, or a second copy would be loaded as `app`

sys.exit(main())
