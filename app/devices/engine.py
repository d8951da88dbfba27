"""Which engine trains a config, and on which back end. Decided from the config, so runs repeat."""

import re
from typing import Any

from app.config.algos import A2c, Dqn, OnPolicy, RolloutBuffer
from app.config.schema import Config
from app.devices.plan import AT_START, Choice
from app.devices.workload import widest_layer
from app.errors import RequestError

_ADAM = {"betas", "eps", "weight_decay"}
_RMSPROP = {"alpha", "eps", "weight_decay"}
# The optimisers that the fast engine has, with the arguments of each that it honours.
_OPTIMIZERS = {"Adam": _ADAM, "AdamW": _ADAM, "RMSprop": _RMSPROP, "RMSpropTFLike": _RMSPROP}
# Activations with no parameters, state or randomness.
ACTIVATIONS = "ELU GELU Hardtanh Identity LeakyReLU Mish ReLU SELU SiLU Sigmoid Softplus Tanh"
_EXTRACTORS = ("CombinedExtractor", "FlattenExtractor", "NatureCNN")
_OWN_MODULES = "your own modules may not do the same thing on every call"
# Past this many numbers in a layer's output, torch's overhead no longer matters.
_TAPE_LIMIT = 2**20


def choose_engine(config: Config, policy: str | None, device: str) -> tuple[Choice, Choice | None]:
    """The engine, and the back end if that is `fast`."""
    if config.engine.name == "sb3":
        return Choice("sb3", "as asked"), None
    if gap := _not_covered(config):
        return Choice("sb3", f"the fast engine does not cover {gap}"), None
    engine = Choice("fast", "SB3's algorithm and files, with less overhead")
    if device == AT_START or policy is None:
        return engine, Choice(AT_START, "it depends on the policy and the device")
    asked, obstacle = config.engine.backend, _against_tape(config, policy, device)
    if asked == "tape" and obstacle:
        raise RequestError(f"engine.backend=tape cannot be used: {obstacle}. Leave it at auto.")
    graphs = ", as CUDA graphs" if uses_graphs(config, device) else ""
    if config.engine.cuda_graphs and device != "cpu" and not graphs:
        graphs = f"; no CUDA graphs, since {_OWN_MODULES}"
    if asked != "auto":
        return engine, Choice(asked, f"as asked{graphs}")
    if obstacle:
        return engine, Choice("eager", f"auto: {obstacle}{graphs}")
    return engine, Choice("tape", "auto: small stock networks on the CPU replay a recording")


def uses_graphs(config: Config, device: str) -> bool:
    return config.engine.cuda_graphs and device != "cpu" and not _has_own_modules(config)


def _not_covered(config: Config) -> str | None:
    algo, policy = config.algo, config.policy
    if algo.contrib:
        return algo.name
    if algo.class_ or policy.class_:
        return f"{'an algorithm' if algo.class_ else 'a policy'} class of your own"
    if policy.kwargs:
        return "policy.kwargs"
    default = "RMSprop" if isinstance(algo, A2c) and algo.use_rms_prop else "Adam"
    optimizer = _short(policy.optimizer_class or default, "optim")
    if optimizer not in _OPTIMIZERS:
        return f"the optimiser {optimizer}"
    if unknown := set(policy.optimizer_kwargs or ()) - _OPTIMIZERS[optimizer]:
        return f"{optimizer}'s {', '.join(sorted(unknown))}"
    if isinstance(algo, RolloutBuffer) and algo.rollout_buffer_class:
        return "a rollout buffer of your own"
    if not isinstance(algo, OnPolicy | Dqn) and not _plain_activation(config):
        return f"{policy.activation_fn} in batched critics"
    return None


def _against_tape(config: Config, policy: str, device: str) -> str | None:
    algo: Any = config.algo
    batch = getattr(algo, "batch_size", algo.n_steps * config.vecenv.n_envs)
    if device != "cpu":
        return "the learner is on a GPU"
    if _has_own_modules(config):
        return _OWN_MODULES
    if policy != "mlp" or config.policy.features_extractor_class:
        return "only MLP policies are recorded"
    if batch * widest_layer(config) > _TAPE_LIMIT:
        return "batches this large gain nothing from a recording"
    return None


def _has_own_modules(config: Config) -> bool:
    extractor = _short(config.policy.features_extractor_class or "NatureCNN", "nn")
    return extractor not in _EXTRACTORS or not _plain_activation(config)


def _plain_activation(config: Config) -> bool:
    return _short(config.policy.activation_fn or "ReLU", "nn") in ACTIVATIONS.split()


def _short(name: str, module: str) -> str:
    return re.sub(rf"^((torch\.|th\.)?{module}|stable_baselines3\.[\w.]+)\.", "", str(name))
