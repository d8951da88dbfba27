"""Speak up when an env in the learner's own process seems stuck."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable

from app.devices.process import PATIENCE

log = logging.getLogger(__name__)


class StallWatch:
    """`calls` is odd while a call into the envs is under way; its owner counts it up."""

    def __init__(self, name_env: Callable[[], str]) -> None:
        self.calls = 0
        self._name_env, self._owner = name_env, threading.get_ident()
        self._over = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._over.set()

    def _watch(self) -> None:
        before = reported = None
        while not self._over.wait(PATIENCE):
            if self.calls % 2 and reported != self.calls == before:
                reported = self.calls
                frame = sys._current_frames()[self._owner]
                if any(
                    f.f_globals.get("__name__") == "bdb" for f, _ in traceback.walk_stack(frame)
                ):
                    continue  # someone is at a debugger's prompt
                stack = "".join(traceback.format_stack(frame, 8))
                log.warning(
                    "Still waiting for %s after %g s. To give up on a stuck env, set "
                    "vecenv.step_timeout. It is at:\n%s",
                    self._name_env(),
                    PATIENCE,
                    stack.rstrip(),
                )
            before = self.calls
