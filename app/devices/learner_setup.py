"""Choose how the learner computes: its device, its threads and its engine.

The choice depends on the config and the kind of policy, never on timing, so that runs repeat.
"""

import re
from dataclasses import dataclass

from ..config.algorithms import Custom, OffPolicy
from ..config.schema import Config
from ..config.suites import is_task, known_policy
from ..errors import RequestError

SMALL = "a small on-policy MLP is faster on the CPU"
# Layer widths from which a second thread may pay, and for on-policy algorithms a GPU does.
THREADED_WIDTH = 256
GPU_WIDTH = 512
_MANY = 256  # envs in one batch, from which a GPU pays too
_ADAM = {"betas", "eps", "weight_decay"}
_RMSPROP = {"alpha", "eps", "weight_decay"}
# The optimisers that the fast engine has, with the arguments of each that it honours.
_OPTIMIZERS = {"Adam": _ADAM, "AdamW": _ADAM, "RMSprop": _RMSPROP, "RMSpropTFLike": _RMSPROP}
# Activations with no parameters, state or randomness.
ACTIVATIONS = "ELU GELU Hardtanh Identity LeakyReLU Mish ReLU SELU SiLU Sigmoid Softplus Tanh"
_EXTRACTORS = ("CombinedExtractor", "FlattenExtractor", "NatureCNN")
# Past this many numbers in a layer's output, torch's overhead no longer matters.
_TAPE_LIMIT = 2**20


@dataclass(frozen=True)
class EngineChoice:
    """Whether the fast engine trains a run, and on which back end."""

    fast: bool
    why: str
    backend: str | None = None  # None under stock SB3, and until the policy and device are known
    backend_why: str = "it depends on the policy and the device"
    graphs: bool = False


@dataclass(frozen=True)
class LearnerSetup:
    """How the learner computes. What is None waits for the env's spaces, or for the model."""

    policy: str | None
    on_gpu: bool | None
    threads: int | None
    engine: EngineChoice
    why: str | None  # for the device, if it is not simply the one in the plan
    n_envs: int | None = None  # how many training envs there turned out to be


def choose_setup(
    config: Config,
    policy: str | None,
    has_gpu: bool,
    threads: int | None,
    cores: int,
    gpu_computes: bool = True,
) -> LearnerSetup:
    """Choose the learner's device, threads and engine for a kind of policy.

    `threads` is what the user asked for, if anything, and `gpu_computes` what torch has found.
    """
    on_gpu: bool | None = has_gpu
    why = None
    if has_gpu and (config.device.learner or config.device.spec) == "auto":
        if not gpu_computes:
            on_gpu, why = False, "auto: torch cannot compute on the GPU"
        elif (on_gpu := gains_from_gpu(config, policy)) is None:
            why = "auto: the CPU for vectors, the GPU for images and dicts"
        elif not on_gpu:
            why = f"auto: {SMALL}"
    if threads is None and on_gpu is not None:
        threads = 1 if on_gpu else _useful_threads(config, policy, cores)
    return LearnerSetup(policy, on_gpu, threads, choose_engine(config, policy, on_gpu), why)


def policy_in_advance(config: Config) -> str | None:
    """Return the kind of policy, or None if only the env's spaces can tell."""
    asked = config.policy.name
    return known_policy(config.env) if asked in ("auto", "lstm") else asked


def gains_from_gpu(config: Config, policy: str | None) -> bool | None:
    """Say whether these networks train faster on a GPU; None until the policy is known."""
    if isinstance(config.algo, OffPolicy | Custom) or _widest_layer(config) >= GPU_WIDTH:
        return True
    if config.vecenv.name == "native" and (is_task(config.env.id) or config.vecenv.n_envs >= _MANY):
        return True  # beside its simulator
    return _beyond_mlp(config, policy)


def _useful_threads(config: Config, policy: str | None, cores: int) -> int | None:
    """Return 1 where more cannot pay, or None where the built model must tell."""
    is_stock_mlp = _beyond_mlp(config, policy) is False and not isinstance(config.algo, Custom)
    is_small = is_stock_mlp and _widest_layer(config) < THREADED_WIDTH
    return 1 if is_small or cores == 1 else None


def _beyond_mlp(config: Config, policy: str | None) -> bool | None:
    if config.policy.features_extractor_class or config.policy.class_ or config.algo.recurrent:
        return True
    return None if policy is None else policy not in ("mlp", "linear")


def _widest_layer(config: Config) -> int:
    arch = config.policy.net_arch
    if arch is None:
        return config.algo.default_width
    networks = arch.values() if isinstance(arch, dict) else [arch]
    return max((width for network in networks for width in network), default=0)


def choose_engine(config: Config, policy: str | None, on_gpu: bool | None) -> EngineChoice:
    """Choose the engine and its back end."""
    if config.engine.name == "sb3":
        return EngineChoice(False, "as asked")
    if not config.algo.is_described:
        return EngineChoice(True, "if algo.class is built on an algorithm that it covers")
    if config.algo.fast_class is None:
        return EngineChoice(False, f"the fast engine does not cover {config.algo.name}")
    why = "SB3's algorithm and files, with less overhead"
    if config.algo.why_always_eager:
        return EngineChoice(True, why, "eager", f"always: {config.algo.why_always_eager}")
    if on_gpu is None or policy is None:
        return EngineChoice(True, why)
    batch = getattr(config.algo, "batch_size", config.algo.rollout_steps * config.vecenv.n_envs)
    has_cnn = policy == "cnn" and not config.policy.features_extractor_class
    why_not_flat = _why_not_flat(config)
    reason = against_tape(on_gpu, why_not_flat, has_cnn, batch * _widest_layer(config))
    asked = config.engine.backend
    if asked in ("native", "tape"):  # two names for one back end
        if reason:
            raise RequestError(
                f"engine.backend={asked} cannot be used: {reason}. Leave it at auto."
            )
        asked = "native"
    graphs, note = False, ""
    if config.engine.cuda_graphs and on_gpu:
        if config.device.ranks > 1:
            why_not_flat = "the ranks exchange gradients within each step"
        graphs = not why_not_flat
        note = ", as CUDA graphs" if graphs else f"; no CUDA graphs, since {why_not_flat}"
    if config.algo.recurrent and (graphs or asked == "compile" or not (reason or asked == "eager")):
        note += "; that is for acting, and the update is plain torch, since its shapes vary"
    if asked != "auto":
        return EngineChoice(True, why, asked, f"as asked{note}", graphs)
    if reason:
        return EngineChoice(True, why, "eager", f"auto: {reason}{note}", graphs)
    reason = "auto: small networks on the CPU replay a compiled recording"
    return EngineChoice(True, why, "native", reason + note)


def against_tape(on_gpu: bool, why_not_flat: str | None, has_cnn: bool, largest: int) -> str | None:
    """Say why a model is not for the tape, in a plan or in a script.

    `largest` is its batch size times its widest layer.
    """
    if on_gpu:
        return "the learner is on a GPU"
    if why_not_flat:
        return why_not_flat
    if has_cnn:
        return "SB3's CNN is too large to gain from a recording"
    return "batches this large gain nothing from a recording" if largest > _TAPE_LIMIT else None


def _why_not_flat(config: Config) -> str | None:
    """Foresee what the engine's `Support` will find, since a plan is made without torch."""
    policy = config.policy
    extractor = _short(policy.features_extractor_class or "NatureCNN", "nn")
    activation = _short(policy.activation_fn or "ReLU", "nn")
    is_stock = extractor in _EXTRACTORS and activation in ACTIVATIONS.split()
    is_own_class = policy.class_ and not str(policy.class_).startswith("berth.")
    if config.algo.recurrent and (is_own_class or not is_stock):
        return "your own modules run as Python, as a recurrent update does"
    optimizer = _short(policy.optimizer_class or config.algo.default_optimizer, "optim")
    if optimizer not in _OPTIMIZERS:
        return f"the optimiser is {optimizer}"
    if unknown := set(policy.optimizer_kwargs or ()) - _OPTIMIZERS[optimizer]:
        return f"the optimiser has {', '.join(sorted(unknown))}"
    return None


def _short(name: str, module: str) -> str:
    return re.sub(rf"^((torch\.|th\.)?{module}|stable_baselines3\.[\w.]+)\.", "", str(name))
