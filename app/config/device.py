"""The forms that a device may be written in."""

import re

FORMS = "auto, cpu, cuda (any free GPU), cuda:N, N, GPU-<uuid> or MIG-<uuid>"

_DEVICE = re.compile(
    r"auto|cpu|cuda|(cuda:)?(?P<index>0|[1-9][0-9]{0,8})"
    r"|(GPU|MIG|MIG-GPU)-[0-9a-fA-F-]+(/[0-9]+/[0-9]+)?"
)


def parse_device(value: object) -> str:
    """The device in its one spelling (`3` becomes `cuda:3`).

    The text is checked here because torch does not: it reads `cuda:259` as GPU 3.
    """
    match = _DEVICE.fullmatch(str(value)) or _DEVICE.fullmatch(str(value).lower())
    if match:
        return f"cuda:{match['index']}" if match["index"] else match[0]
    if isinstance(value, list) or "," in str(value):
        raise ValueError(
            "one device. Give a role its own with device.learner, device.envs or device.eval, "
            "or sweep with -m device=cuda:0,cuda:1"
        )
    near = re.fullmatch(r"(?:gpu|cuda):?0*([0-9]{1,9})?", str(value).lower())
    if near:
        raise ValueError(f"{FORMS}. You may mean {f'cuda:{near[1]}' if near[1] else 'cuda'}")
    raise ValueError(FORMS)


def is_device(value: str) -> bool:
    return _DEVICE.fullmatch(value) is not None


def names_a_card(device: str) -> bool:
    return device not in ("auto", "cpu", "cuda")
