"""The two ways in which a recording gives way to the Python that it stands for."""


class NotRecordable(Exception):
    """A recording of the function could not be trusted. The message says why."""


class CheckFailed(Exception):
    """A value is one that torch may refuse. The function must run as Python, with its checks."""
