"""The types and ranges of SB3's hyperparameters. Their defaults are in conf/algo/."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from app.config.fields import (
    Count,
    CountOrZero,
    Flag,
    Fraction,
    MaybeArguments,
    MaybeClass,
    NonNegative,
    Positive,
    Text,
    either,
    number,
    one_of,
    optional,
    read,
    whole,
)
from app.errors import RequestError, suggest

_positive = number(0, above=True)


@dataclass(frozen=True)
class Linear:
    """A schedule that falls from `start` to zero over the run."""

    start: float


@dataclass(frozen=True)
class Noise:
    type: Annotated[str, one_of("normal", "ornstein_uhlenbeck")] = "normal"
    std: NonNegative = 0.1


def _schedule(value: object) -> float | Linear:
    try:
        if isinstance(value, str) and value.startswith("lin_"):
            return Linear(_positive(value.removeprefix("lin_")))
        return float(number(0)(value))
    except ValueError:
        raise ValueError(
            "a number of 0 or more, or a linear schedule such as lin_3e-4 (the only schedule)"
        ) from None


def _train_freq(value: object) -> tuple[int, str]:
    if isinstance(value, list) and len(value) == 2:
        return whole(1)(value[0]), one_of("step", "episode")(value[1])
    try:
        return whole(1)(value), "step"
    except ValueError:
        raise ValueError("a number of steps, or a pair such as [1, episode]") from None


def _learned(value: object) -> str:
    if value == "auto":
        return "auto"
    if isinstance(value, str) and value.startswith("auto_"):
        return f"auto_{_positive(value.removeprefix('auto_'))}"
    raise ValueError("auto, or auto_0.1 to start it from 0.1")


def _noise(value: object) -> Noise:
    if not isinstance(value, dict):
        raise ValueError("null, or a noise such as {type: normal, std: 0.1}")
    return read(Noise, value, "algo.action_noise.")


Schedule = Annotated[float | Linear, _schedule]
CountOrAll = Annotated[int, whole(-1)]


@dataclass(frozen=True)
class Algo:
    # The policy_kwargs that this algorithm's policies take beyond the common ones.
    policy_keys: ClassVar[tuple[str, ...]] = ()
    # The widest layer of its default networks.
    default_width: ClassVar[int] = 64
    # The Gymnasium spaces that it can act in.
    actions: ClassVar[tuple[str, ...]] = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")

    name: Text
    learning_rate: Schedule
    gamma: Fraction
    n_steps: Count


@dataclass(frozen=True)
class OnPolicy(Algo):
    policy_keys = (
        "share_features_extractor",
        "ortho_init",
        "log_std_init",
        "full_std",
        "use_expln",
        "squash_output",
    )

    gae_lambda: Fraction
    ent_coef: Annotated[float, number()]
    vf_coef: NonNegative
    max_grad_norm: Positive
    normalize_advantage: Flag
    use_sde: Flag
    sde_sample_freq: CountOrAll
    rollout_buffer_class: MaybeClass
    rollout_buffer_kwargs: MaybeArguments
    stats_window_size: Count


@dataclass(frozen=True)
class Ppo(OnPolicy):
    batch_size: Count
    n_epochs: Count
    clip_range: Schedule
    clip_range_vf: Annotated[float | Linear | None, optional(_schedule)]
    target_kl: Annotated[float | None, optional(_positive)]


@dataclass(frozen=True)
class A2c(OnPolicy):
    rms_prop_eps: Positive
    use_rms_prop: Flag


@dataclass(frozen=True)
class OffPolicy(Algo):
    buffer_size: Count
    learning_starts: CountOrZero
    batch_size: Count
    tau: Fraction
    train_freq: Annotated[tuple[int, str], _train_freq]
    gradient_steps: CountOrAll
    replay_buffer_class: MaybeClass
    replay_buffer_kwargs: MaybeArguments
    optimize_memory_usage: Flag


@dataclass(frozen=True)
class Dqn(OffPolicy):
    actions = ("Discrete",)

    target_update_interval: Count
    exploration_fraction: Fraction
    exploration_initial_eps: Fraction
    exploration_final_eps: Fraction
    max_grad_norm: Positive
    stats_window_size: Count


@dataclass(frozen=True)
class Ddpg(OffPolicy):
    policy_keys = ("share_features_extractor", "n_critics")
    default_width = 400
    actions = ("Box",)

    action_noise: Annotated[Noise | None, optional(_noise)]


@dataclass(frozen=True)
class Td3(Ddpg):
    policy_delay: Count
    target_policy_noise: NonNegative
    target_noise_clip: NonNegative
    stats_window_size: Count


@dataclass(frozen=True)
class Sac(OffPolicy):
    policy_keys = (*Ddpg.policy_keys, "log_std_init", "use_expln", "clip_mean")
    default_width = 256
    actions = ("Box",)

    action_noise: Annotated[Noise | None, optional(_noise)]
    ent_coef: Annotated[float | str, either(number(0), _learned)]
    target_update_interval: Count
    target_entropy: Annotated[float | str, either(number(), one_of("auto"))]
    use_sde: Flag
    sde_sample_freq: CountOrAll
    use_sde_at_warmup: Flag
    stats_window_size: Count


ALGOS: dict[str, type[Algo]] = {
    "ppo": Ppo,
    "a2c": A2c,
    "dqn": Dqn,
    "sac": Sac,
    "td3": Td3,
    "ddpg": Ddpg,
}


def parse_algo(values: Any) -> Algo:
    name = str(values.get("name") if isinstance(values, dict) else values)
    if name not in ALGOS:
        raise RequestError(
            f"There is no algorithm {name}.{suggest(name, ALGOS)} Choose from {', '.join(ALGOS)}; "
            "a file of your own starts from one of them with `defaults: [ppo]`."
        )
    return read(ALGOS[name], values, "algo.")
