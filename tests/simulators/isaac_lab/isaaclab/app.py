"""A stand-in for Isaac Lab's launcher, which does to its process what that of 2.3.2 does."""

import logging
import os
import signal

running = []


class AppLauncher:
    def __init__(self, headless):
        running.append(self)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(0))  # closing Kit ends the process
        logging.getLogger().handlers.clear()
        logging.getLogger().setLevel(logging.DEBUG)
