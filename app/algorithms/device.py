"""Make sure that torch can compute on the planned GPU. SB3 would fall to the CPU in silence."""

import torch
from threadpoolctl import ThreadpoolController

from app.devices.plan import ProcessPlan
from app.devices.process import inherited_environ
from app.errors import RequestError


def use_device(process: ProcessPlan) -> str:
    """Set this process up as planned, and return the device to give SB3."""
    assert process.threads is not None
    _leave_the_compiler_unloaded()
    torch.set_num_threads(process.threads)
    if "OPENBLAS_NUM_THREADS" not in inherited_environ():
        # NumPy's pool and torch's would stall each other, so torch's alone gets the threads.
        ThreadpoolController().select(threading_layer="pthreads").limit(limits=1)
    if process.device != "cpu":
        try:
            (torch.ones(1, device=process.torch_device) + 1).item()
        except (RuntimeError, AssertionError) as error:
            raise RequestError(
                f"torch {torch.__version__} cannot compute on {process.gpu}: {error}\nCheck that "
                f"this torch fits the driver and the card, or set device.{process.role}=cpu."
            ) from None
    return process.torch_device


def _leave_the_compiler_unloaded() -> None:
    """Making or saving an optimiser would import it, in seconds, only to tell it to keep out."""
    for name in ("add_param_group", "state_dict", "load_state_dict"):
        method = getattr(torch.optim.Optimizer, name)
        setattr(torch.optim.Optimizer, name, getattr(method, "__wrapped__", method))
