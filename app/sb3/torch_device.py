"""Turn the `device` that a script gives an algorithm into one that torch can really compute on."""

import torch

from ..config.fields import parse_device
from ..devices import cuda, placement
from ..devices.gpu import bare
from ..errors import RequestError, describe


def checked_device(asked: torch.device | str | int) -> torch.device | str:
    """Return the device to give SB3, or raise where SB3 would fall to the CPU in silence.

    Numbers are torch's own, except that the card which `use_device` chose also keeps its name.
    """
    text = str(asked)
    if text in ("auto", "cpu"):
        return asked if isinstance(asked, torch.device) else text
    if text.partition(":")[0] in ("cpu", "meta", "mps", "xpu"):
        device = text
    else:
        try:
            device = _cuda_device(parse_device(text))
        except ValueError as expected:
            raise RequestError(f"device={text}: expected {expected}.") from None
    try:
        torch.empty(1, device=device).fill_(1)
    except (RuntimeError, AssertionError) as error:
        raise RequestError(
            f"device={text}: torch {torch.__version__} cannot compute there ({describe(error)}). "
            "Run `berth doctor`, or use device='cpu'."
        ) from None
    return device


def _cuda_device(spec: str) -> str:
    if (placed := placement.current()) is not None:
        if placed.gpu is None or not placed.answers_to(spec):
            raise RequestError(
                f"device={spec}: use_device({placed.spec!r}) has placed this process on "
                f"{placed.gpu or 'the CPU'}, and it sees no other GPU. Give both the same device."
            )
        return spec if spec == "cuda" else "cuda:0"
    if not torch.cuda.is_available():
        why = "it sees no GPU" if torch.version.cuda else "it was built without CUDA"
        raise RequestError(
            f"device={spec}: torch cannot use a GPU, since {why}. "
            "Run `berth doctor`, or use device='cpu'."
        )
    count = torch.cuda.device_count()
    if not spec.startswith("cuda"):
        found = [
            n for n, uuid in enumerate(cuda.current_cards() or ()) if uuid.startswith(bare(spec))
        ]
        if len(found) != 1:
            raise RequestError(f"device={spec} fits {len(found)} of torch's GPUs. Check the UUID.")
        return f"cuda:{found[0]}"
    if spec != "cuda" and int(spec.removeprefix("cuda:")) >= count:
        raise RequestError(
            f"device={spec}: torch sees only cuda:0 to cuda:{count - 1}. Choose one."
        )
    return spec
