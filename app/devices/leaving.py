"""End a process whose work is done, even if an env has left a thread running."""

import atexit
import logging
import os
import sys
import threading
import time

log = logging.getLogger(__name__)

_SECONDS = 3.0


def leave_soon(code: int) -> None:
    """Python waits for such a thread for ever, and the process would keep its GPU and lease."""
    if _stragglers():
        threading.Thread(target=_leave, args=[code], daemon=True).start()


def _stragglers() -> list[str]:
    others = (t for t in threading.enumerate() if t is not threading.main_thread() and not t.daemon)
    names = [f"the thread {thread.name}" for thread in others]
    if multiprocessing := sys.modules.get("multiprocessing"):
        children = multiprocessing.active_children()
        names += [f"the process {child.name}" for child in children if not child.daemon]
    return names


def _leave(code: int) -> None:
    time.sleep(_SECONDS)
    if not (names := _stragglers()):
        return
    log.warning("Leaving without %s. Have the env end it in close().", " and ".join(names))
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.kill()
    handlers = threading.Thread(target=atexit._run_exitfuncs, daemon=True)
    try:
        handlers.start()
        handlers.join(_SECONDS)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
