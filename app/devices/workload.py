"""What a job's networks would gain from a GPU or from threads, judged from its config alone."""

from app.config.algos import OffPolicy
from app.config.schema import Config
from app.config.suites import known_policy

# Layer widths from which a second thread, and for on-policy algorithms a GPU, start to pay.
THREADED_WIDTH = 256
GPU_WIDTH = 512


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
    if (
        config.policy.features_extractor_class
        or config.policy.class_
        or config.algo.name == "ppo_lstm"
    ):
        return True
    return None if policy is None else policy not in ("mlp", "linear")


def widest_layer(config: Config) -> int:
    arch = config.policy.net_arch
    if arch is None:
        return config.algo.default_width
    networks = arch.values() if isinstance(arch, dict) else [arch]
    return max((width for network in networks for width in network), default=0)
