"""Keep torch from importing its compiler where that has nothing to do."""

import contextlib

import torch._compile
from torch.optim import Optimizer

_KEEPING_IT_OUT = ("add_param_group", "state_dict", "load_state_dict")


def compiler_left_unloaded() -> contextlib.ExitStack:
    """Making or saving an optimiser would import it, in seconds, only to tell it to keep out.

    That ends now. As a context manager, the result puts torch back as it was.
    """
    undo = contextlib.ExitStack()
    for name in _KEEPING_IT_OUT:
        method = getattr(Optimizer, name)
        if getattr(method, "__globals__", None) is vars(torch._compile):  # and no user's patch
            undo.callback(setattr, Optimizer, name, method)
            setattr(Optimizer, name, method.__wrapped__)
    return undo
