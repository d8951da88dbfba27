"""All that a wheel installs as `app`, so that `python -m app` works there too.

This folder has no `__init__.py`, so any `app` of the user's own is found before it.
"""

import sys

from berth.cli import main

sys.exit(main())
