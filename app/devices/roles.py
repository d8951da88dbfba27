"""Which GPU each role of a job is shown. No env has been made yet, and none is needed."""

from dataclasses import dataclass

from ..config.fields import names_a_gpu
from ..config.schema import Config
from ..config.suites import cpu_suite
from ..errors import RequestError
from .gpu import Gpu
from .inventory import Inventory, emptiest_gpu, is_filled, is_free, named_gpus, no_gpu, why_no_gpu
from .learner_setup import gains_from_gpu, policy_in_advance

SMALL = "a small on-policy MLP is faster on the CPU"


@dataclass(frozen=True)
class Role:
    key: str  # the config key that speaks for it
    asked: str
    gpu: Gpu | None
    why: str


@dataclass(frozen=True)
class Roles:
    learner: Role
    envs: Role
    eval: Role | None  # None: evaluation follows the other two
    named: tuple[Gpu, ...]  # the GPUs in use that the user named
    takes_any: bool  # it also uses one that was chosen for it
    waits: bool  # that one is not free, and the user asked for a free one


def assign_roles(config: Config, inventory: Inventory) -> Roles:
    devices = config.device
    requests = {
        "learner": ("device.learner", devices.learner),
        "envs": ("device.envs", devices.envs),
        "eval": ("device.eval", devices.eval),
        "job": ("device", devices.spec),
    }
    named = {
        role: named_gpus(key, asked, inventory)[0]
        for role, (key, asked) in requests.items()
        if asked is not None and names_a_gpu(asked)
    }
    # `cuda` and `auto` mean one card for the whole job: the one that it names, if it names one.
    own = named.get("job") or named.get("learner") or named.get("envs")
    card = own or (inventory.grant.gpu if inventory.grant else emptiest_gpu(inventory))
    taken = bool(card and not own and not inventory.grant and not is_free(card, inventory))

    def assign(role: str) -> Role:
        source = role if requests[role][1] is not None else "job"
        key, asked = requests[source]
        assert asked is not None
        if asked == "auto":
            choose = _auto_learner if role == "learner" else _auto_envs
            gpu, why = choose(config, inventory, card)
            if gpu and taken and is_filled(gpu, inventory):
                gpu, why = None, "every GPU is largely full"
            elif gpu and taken:
                why += "; no GPU is free, so it shares the emptiest"
            return Role(key, asked, gpu, f"auto: {why}")
        if asked == "cuda" and card is None:
            raise no_gpu(key, asked, inventory)
        gpu = card if asked == "cuda" else named.get(source)
        if gpu is not None and role != "envs" and not inventory.torch_cuda:
            remedy = "set device.learner=cpu to leave the GPU to the envs"
            if role == "eval":
                remedy = "leave device.eval unset, or set device.eval=cpu"
            raise RequestError(
                f"{key}={asked} puts the {'learner' if role == 'learner' else 'evaluated policy'} "
                f"on {gpu}, but this torch was built without CUDA. Install a CUDA build of torch, "
                f"or {remedy}."
            )
        return Role(key, asked, gpu, f"{key}={asked}")

    evaluates_apart = config.eval.every > 0 and devices.eval not in (None, "auto")
    learner, envs = assign("learner"), assign("envs")
    evaluation = assign("eval") if evaluates_apart else None
    placed = [(role.gpu, role.asked) for role in (learner, envs, evaluation) if role and role.gpu]
    floating = [asked for _, asked in placed if not own and not names_a_gpu(asked)]
    fixed = dict.fromkeys(gpu for gpu, asked in placed if own or names_a_gpu(asked))
    waits = taken and "cuda" in floating
    return Roles(learner, envs, evaluation, tuple(fixed), bool(floating), waits)


def _auto_learner(config: Config, inventory: Inventory, card: Gpu | None) -> tuple[Gpu | None, str]:
    gains = gains_from_gpu(config, policy_in_advance(config))
    if not inventory.usable:
        return None, why_no_gpu(inventory)
    if gains is False:
        return None, SMALL
    if not inventory.torch_cuda:
        return None, "this torch was built without CUDA"
    return card, "these networks train faster on a GPU"


def _auto_envs(config: Config, inventory: Inventory, card: Gpu | None) -> tuple[Gpu | None, str]:
    if suite := cpu_suite(config.env):
        return None, f"{suite.name} envs run on the CPU"
    if card is None:
        return None, why_no_gpu(inventory)
    return card, "this env might use a GPU"
