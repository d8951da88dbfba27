"""Make `import berth` work in a checkout, where the source is in app/.

A wheel installs app/ as `berth`, and leaves this file out.
"""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location("berth", Path(__file__).parent / "app/__init__.py")
assert _spec and _spec.loader
sys.modules["berth"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["berth"])
if __name__ == "__main__":
    importlib.import_module("berth.__main__")
