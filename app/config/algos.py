"""The types and ranges of SB3's hyperparameters. Their defaults are in conf/algo/."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from app.config.fields import (
    Count,
    CountOrZero,
    Flag,
    Fraction,
    MaybeArguments,
    MaybeClass,
    MaybeCount,
    NonNegative,
    Positive,
    Text,
    either,
    keyword_of,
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
    value = keyword_of(value)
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
    if (value := keyword_of(value)) == "auto":
        return "auto"
    if isinstance(value, str) and value.startswith("auto_"):
        return f"auto_{_positive(value.removeprefix('auto_'))}"
    raise ValueError("auto, or auto_0.1 to start it from 0.1")


def _noise(value: object) -> Noise:
    if not isinstance(value, dict):
        raise ValueError("null, or a noise such as {type: normal, std: 0.1}")
    return read(Noise, value, "algo.action_noise.")


Names = tuple[str, ...]
Schedule = Annotated[float | Linear, _schedule]
CountOrAll = Annotated[int, whole(-1)]


@dataclass(frozen=True)
class Algo:
    # Its class in SB3 or in sb3-contrib.
    target: ClassVar[str]
    # The policy_kwargs that this algorithm's policies take beyond the common ones.
    policy_keys: ClassVar[Names] = ()
    # The widest layer of its default networks.
    default_width: ClassVar[int] = 64
    # The Gymnasium spaces that it can act in.
    actions: ClassVar[Names] = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
    # The kinds of policy that it has.
    policies: ClassVar[Names] = ("mlp", "cnn", "multi_input")

    name: Text
    learning_rate: Schedule
    class_: MaybeClass = field(default=None, kw_only=True)  # the user's own, in place of `target`
    kwargs: MaybeArguments = field(default=None, kw_only=True)  # its further arguments

    @property
    def contrib(self) -> bool:
        return self.target.startswith("sb3_contrib.")


@dataclass(frozen=True)
class Sde:
    use_sde: Flag
    sde_sample_freq: CountOrAll


@dataclass(frozen=True)
class RolloutBuffer:
    rollout_buffer_class: MaybeClass
    rollout_buffer_kwargs: MaybeArguments


@dataclass(frozen=True)
class OnPolicy(Algo):
    policy_keys: ClassVar[Names] = (
        "share_features_extractor",
        "ortho_init",
        "log_std_init",
        "full_std",
        "use_expln",
        "squash_output",
    )

    gamma: Fraction
    n_steps: Count
    gae_lambda: Fraction
    normalize_advantage: Flag
    stats_window_size: Count


@dataclass(frozen=True)
class ActorCritic(OnPolicy):
    ent_coef: Annotated[float, number()]
    vf_coef: NonNegative
    max_grad_norm: Positive


@dataclass(frozen=True)
class A2c(ActorCritic, Sde, RolloutBuffer):
    target = "stable_baselines3.A2C"

    rms_prop_eps: Positive
    use_rms_prop: Flag


@dataclass(frozen=True)
class Clipped(ActorCritic):
    batch_size: Count
    n_epochs: Count
    clip_range: Schedule
    clip_range_vf: Annotated[float | Linear | None, optional(_schedule)]
    target_kl: Annotated[float | None, optional(_positive)]


@dataclass(frozen=True)
class Ppo(Clipped, Sde, RolloutBuffer):
    target = "stable_baselines3.PPO"


@dataclass(frozen=True)
class PpoLstm(Clipped, Sde):
    target = "sb3_contrib.RecurrentPPO"
    policy_keys = (
        *OnPolicy.policy_keys,
        *("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm"),
    )
    default_width = 256
    policies = (*Algo.policies, "lstm")


@dataclass(frozen=True)
class MaskablePpo(Clipped, RolloutBuffer):
    target = "sb3_contrib.MaskablePPO"
    policy_keys = ("share_features_extractor", "ortho_init")
    actions = ("Discrete", "MultiDiscrete", "MultiBinary")


@dataclass(frozen=True)
class Trpo(OnPolicy, Sde, RolloutBuffer):
    target = "sb3_contrib.TRPO"

    batch_size: Count
    cg_max_steps: Count
    cg_damping: NonNegative
    line_search_shrinking_factor: Fraction
    line_search_max_iter: Count
    n_critic_updates: Count
    target_kl: Positive
    sub_sampling_factor: Count


@dataclass(frozen=True)
class OffPolicy(Algo):
    gamma: Fraction
    n_steps: Count
    buffer_size: Count
    learning_starts: CountOrZero
    batch_size: Count
    train_freq: Annotated[tuple[int, str], _train_freq]
    gradient_steps: CountOrAll
    replay_buffer_class: MaybeClass
    replay_buffer_kwargs: MaybeArguments
    optimize_memory_usage: Flag


@dataclass(frozen=True)
class Dqn(OffPolicy):
    target = "stable_baselines3.DQN"
    actions = ("Discrete",)

    tau: Fraction
    target_update_interval: Count
    exploration_fraction: Fraction
    exploration_initial_eps: Fraction
    exploration_final_eps: Fraction
    max_grad_norm: Annotated[float | None, _positive]
    stats_window_size: Count


@dataclass(frozen=True)
class QrDqn(Dqn):
    target = "sb3_contrib.QRDQN"
    policy_keys = ("n_quantiles",)

    max_grad_norm: Annotated[float | None, optional(_positive)]


@dataclass(frozen=True)
class Continuous(OffPolicy):
    policy_keys: ClassVar[Names] = ("share_features_extractor", "n_critics")
    actions = ("Box",)

    action_noise: Annotated[Noise | None, optional(_noise)]


@dataclass(frozen=True)
class Ddpg(Continuous):
    target = "stable_baselines3.DDPG"
    default_width = 400

    tau: Fraction


@dataclass(frozen=True)
class Td3(Ddpg):
    target = "stable_baselines3.TD3"

    policy_delay: Count
    target_policy_noise: NonNegative
    target_noise_clip: NonNegative
    stats_window_size: Count


@dataclass(frozen=True)
class Soft(Continuous, Sde):
    policy_keys: ClassVar[Names] = (
        *Continuous.policy_keys,
        "log_std_init",
        "use_expln",
        "clip_mean",
    )
    default_width = 256

    ent_coef: Annotated[float | str, either(number(0), _learned)]
    target_entropy: Annotated[float | str, either(number(), one_of("auto"))]
    use_sde_at_warmup: Flag
    stats_window_size: Count


@dataclass(frozen=True)
class Sac(Soft):
    target = "stable_baselines3.SAC"

    tau: Fraction
    target_update_interval: Count


@dataclass(frozen=True)
class Tqc(Sac):
    target = "sb3_contrib.TQC"
    policy_keys = (*Soft.policy_keys, "n_quantiles")

    top_quantiles_to_drop_per_net: CountOrZero


@dataclass(frozen=True)
class CrossQ(Soft):
    target = "sb3_contrib.CrossQ"
    default_width = 1024
    policies = ("mlp",)

    policy_delay: Count


@dataclass(frozen=True)
class Ars(Algo):
    target = "sb3_contrib.ARS"
    policy_keys = ("squash_output",)
    actions = ("Box", "Discrete")
    policies = ("mlp", "linear")

    n_delta: Count
    n_top: MaybeCount
    delta_std: Schedule
    zero_policy: Flag
    alive_bonus_offset: Annotated[float, number()]
    n_eval_episodes: Count
    stats_window_size: Count


ALGOS: dict[str, type[Algo]] = {
    "ppo": Ppo,
    "a2c": A2c,
    "dqn": Dqn,
    "sac": Sac,
    "td3": Td3,
    "ddpg": Ddpg,
    "tqc": Tqc,
    "qrdqn": QrDqn,
    "trpo": Trpo,
    "crossq": CrossQ,
    "ars": Ars,
    "ppo_lstm": PpoLstm,
    "maskable_ppo": MaskablePpo,
}


def parse_algo(values: Any) -> Algo:
    name = str(values.get("name") if isinstance(values, dict) else values)
    if name not in ALGOS:
        raise RequestError(
            f"There is no algorithm {name}.{suggest(name, ALGOS)} Choose from {', '.join(ALGOS)}; "
            "a file of your own starts from one of them with `defaults: [ppo]`."
        )
    return read(ALGOS[name], values, "algo.")
