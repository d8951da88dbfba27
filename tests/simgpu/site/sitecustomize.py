"""Python runs this as it starts: from here on, torch is a CUDA build for the simulated node.

Nothing is loaded until something imports torch, so a process that never does stays light.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def _load(name):
    """Under torch's name, since it is a part of this build, and no code of the user's."""
    file = HERE.parent / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"torch._simulated_{name}", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        module.__file__ = self.path
        super().exec_module(module)
        _load("torch_cuda").install(lambda: _load("device"))


class _TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            spec.loader = _TorchLoader(name, spec.origin)
            # Whoever reads torch's version without importing it finds the file beside this one.
            spec.origin = str(HERE / "torch-files/__init__.py")
        return spec


sys.meta_path.insert(0, _TorchFinder)
