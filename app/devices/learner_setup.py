"""What a job's networks would gain from a GPU or from threads, judged from its config alone."""

import re
from typing import Any

from ..config.algorithms import Continuous, OffPolicy, RolloutBuffer
from ..config.schema import Config
from ..config.suites import known_policy
from ..errors import RequestError
from .device_plan import AT_START, Choice

# Layer widths from which a second thread, and for on-policy algorithms a GPU, start to pay.
THREADED_WIDTH = 256
GPU_WIDTH = 512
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


def policy_in_advance(config: Config) -> str | None:
    """The kind of policy, or None while it waits for the env's spaces."""
    asked = config.policy.name
    return known_policy(config.env) if asked in ("auto", "lstm") else asked


def gains_from_gpu(config: Config, policy: str | None) -> bool | None:
    if isinstance(config.algo, OffPolicy) or widest_layer(config) >= GPU_WIDTH:
        return True
    return _beyond_mlp(config, policy)


def useful_threads(config: Config, policy: str | None, cores: int) -> int | None:
    """For a learner on the CPU. It changes results' last bits, so the vec-env has no say in it."""
    beyond_mlp = _beyond_mlp(config, policy)
    if beyond_mlp is None:
        return None
    return min(cores, 8 if beyond_mlp else 4 if widest_layer(config) >= THREADED_WIDTH else 1)


def _beyond_mlp(config: Config, policy: str | None) -> bool | None:
    if config.policy.features_extractor_class or config.policy.class_ or config.algo.recurrent:
        return True
    return None if policy is None else policy not in ("mlp", "linear")


def widest_layer(config: Config) -> int:
    arch = config.policy.net_arch
    if arch is None:
        return config.algo.default_width
    networks = arch.values() if isinstance(arch, dict) else [arch]
    return max((width for network in networks for width in network), default=0)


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
    if algo.fast_class is None:
        return algo.name
    if algo.class_ or policy.class_:
        return f"{'an algorithm' if algo.class_ else 'a policy'} class of your own"
    if policy.kwargs:
        return "policy.kwargs"
    optimizer = _short(policy.optimizer_class or algo.default_optimizer, "optim")
    if optimizer not in _OPTIMIZERS:
        return f"the optimiser {optimizer}"
    if unknown := set(policy.optimizer_kwargs or ()) - _OPTIMIZERS[optimizer]:
        return f"{optimizer}'s {', '.join(sorted(unknown))}"
    if isinstance(algo, RolloutBuffer) and algo.rollout_buffer_class:
        return "a rollout buffer of your own"
    if isinstance(algo, Continuous) and not _plain_activation(config):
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
