"""Keep what envs change in the learner's process from reaching the learner.

Simulators set torch's default device and dtype, change the working folder, and take over the
signals and the logging. They go on finding their own defaults and folder whenever they are called.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..process.signals import Handlers

Settings = dict[str, Any]  # None stands for torch's own default


class OwnSettings:
    """The process's settings as its envs have them."""

    def __init__(self) -> None:
        self._changes: Settings = {}
        self.differ = False  # whether the envs have ever changed anything

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Give the envs their settings within the block, and the learner its own afterwards."""
        learners = _read()
        handlers = Handlers()
        root = logging.getLogger()
        log_level = root.level
        log_handlers = list(root.handlers)
        _write(self._changes)
        try:
            yield
        finally:
            self._changes = {k: v for k, v in _read().items() if v != learners[k]}
            _write({name: learners[name] for name in self._changes})
            self.differ |= handlers.reinstall() or bool(self._changes)
            if root.level != log_level:
                root.setLevel(log_level)
            for handler in log_handlers:
                root.addHandler(handler)


# A library sets itself up once in a process, however many pools then use it.
OWN_SETTINGS = OwnSettings()


def _read() -> Settings:
    settings: Settings = dict.fromkeys(("folder", "dtype", "device", "gradients"))
    with contextlib.suppress(FileNotFoundError):
        settings["folder"] = os.getcwd()
    torch = sys.modules.get("torch")
    if torch is not None:
        if torch.get_default_dtype() != torch.float32:
            settings["dtype"] = torch.get_default_dtype()
        if not torch.is_grad_enabled():
            settings["gradients"] = False
        # `get_default_device` cannot tell none from the CPU, which slows every call to torch.
        settings["device"] = getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None)
    return settings


def _write(settings: Settings) -> None:
    if settings.get("folder"):
        with contextlib.suppress(FileNotFoundError):  # a simulator's temporary one may have gone
            os.chdir(settings["folder"])
    if "dtype" in settings:
        sys.modules["torch"].set_default_dtype(settings["dtype"] or sys.modules["torch"].float32)
    if "device" in settings:
        sys.modules["torch"].set_default_device(settings["device"])
    if "gradients" in settings:
        sys.modules["torch"].set_grad_enabled(settings["gradients"] is None)
