"""One spec for each algorithm: its class, what it can do, and its hyperparameters' types.

No other file tells algorithms apart by name. To add one, write its spec here, list it in `ALGOS`,
and put its defaults in conf/algo/.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from ..errors import RequestError, suggest
from .fields import (
    Count,
    CountOrZero,
    Flag,
    Fraction,
    MaybeArguments,
    MaybeClass,
    MaybeCount,
    MaybeFlag,
    NonNegative,
    Positive,
    Text,
    dotted_name,
    either,
    flag,
    keyword_of,
    number,
    one_of,
    optional,
    read,
    whole,
)

CUSTOM = "custom"
_positive = number(0, above=True)


@dataclass(frozen=True)
class Linear:
    """A schedule that falls from `start` to zero over the run."""

    start: float


@dataclass(frozen=True)
class Adaptive:
    """A learning rate that begins at `start`, and then follows the KL divergence."""

    start: float


@dataclass(frozen=True)
class Named:
    """A schedule of the user's: a function of the share of the run that remains."""

    name: str


@dataclass(frozen=True)
class Noise:
    """Noise that is added to the actions while exploring."""

    type: Annotated[str, one_of("normal", "ornstein_uhlenbeck")] = "normal"
    std: NonNegative = 0.1


def _schedule(value: object) -> float | Linear | Named:
    with contextlib.suppress(ValueError):
        if isinstance(word := keyword_of(value), str) and word.startswith("lin_"):
            return Linear(_positive(word.removeprefix("lin_")))
        return float(number(0)(value))
    with contextlib.suppress(ValueError):
        if not (name := dotted_name(value)).isidentifier():
            return Named(name)
    raise ValueError(
        "a number of 0 or more, a linear schedule such as lin_3e-4, or a function such as "
        "my_module.cosine"
    )


def _ppos_rate(value: object) -> float | Linear | Named | Adaptive:
    if isinstance(word := keyword_of(value), str) and word.startswith("adaptive_"):
        with contextlib.suppress(ValueError):
            return Adaptive(_positive(word.removeprefix("adaptive_")))
    return _schedule(value)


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
Schedule = Annotated[float | Linear | Named, _schedule]
CountOrAll = Annotated[int, whole(-1)]


@dataclass(frozen=True)
class Algo:
    """The base of every algorithm's spec.

    Class variables describe the algorithm. Fields are its keys under `algo` in the config.
    """

    # Its class in SB3 or in sb3-contrib.
    target: ClassVar[str]
    # Its class on the fast engine, under berth.sb3, if it has one.
    fast_class: ClassVar[str | None] = None
    # Why its update on the fast engine is never recorded or compiled, if it is not.
    why_always_eager: ClassVar[str | None] = None
    # The Gymnasium spaces that it can act in.
    actions: ClassVar[Names] = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
    # The kinds of policy that it has.
    policies: ClassVar[Names] = ("mlp", "cnn", "multi_input")
    # The policy_kwargs that its policies take beyond the common ones.
    policy_keys: ClassVar[Names] = ()
    # Prefixes of the common policy_kwargs that its policies do not take.
    refused_policy_keys: ClassVar[Names] = ()
    # What `net_arch` calls its critic; None if it has one network.
    critic: ClassVar[str | None] = None
    # The widest layer of its default networks.
    default_width: ClassVar[int] = 64
    # The algorithm that `policy=lstm` turns it into.
    recurrent_variant: ClassVar[str | None] = None
    recurrent: ClassVar[bool] = False
    uses_masks: ClassVar[bool] = False
    # Whether it plays whole episodes with random candidates, and so has no buffer.
    population_based: ClassVar[bool] = False
    # Whether it learns from SB3's replay buffer.
    replays: ClassVar[bool] = False
    # Rollouts between the logs of an on-policy algorithm, which is SB3's default.
    log_interval: ClassVar[int] = 1
    # Whether the class variables above are known, which a custom algorithm's are not in a plan.
    is_described: ClassVar[bool] = True

    name: Text
    learning_rate: Schedule
    class_: MaybeClass = field(default=None, kw_only=True)  # the user's own, in place of `target`
    kwargs: MaybeArguments = field(default=None, kw_only=True)  # its further arguments

    @property
    def contrib(self) -> bool:
        """Whether it needs sb3-contrib."""
        return self.target.startswith("sb3_contrib.")

    @property
    def default_optimizer(self) -> str:
        """The optimiser that it uses unless the policy names another."""
        return "Adam"

    @property
    def rollout_steps(self) -> int:
        """How many steps each env takes between updates, or 1 where that varies."""
        return 1

    def problems(self, n_envs: int) -> Iterator[str]:
        """Yield a message for each combination of hyperparameters that cannot work."""
        if self.kwargs and not self.class_:
            yield "algo.kwargs is for a class of your own. Name it in algo.class, or leave it out."


@dataclass(frozen=True)
class Sde:
    """The keys of state-dependent exploration (gSDE)."""

    use_sde: Flag
    sde_sample_freq: CountOrAll


@dataclass(frozen=True)
class RolloutBuffer:
    """The keys that choose a rollout buffer."""

    rollout_buffer_class: MaybeClass
    rollout_buffer_kwargs: MaybeArguments


@dataclass(frozen=True)
class OnPolicy(Algo):
    """An algorithm that learns from each rollout as it is collected, and then drops it."""

    critic = "vf"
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

    @property
    def rollout_steps(self) -> int:
        return self.n_steps

    def problems(self, n_envs: int) -> Iterator[str]:
        yield from super().problems(n_envs)
        if self.normalize_advantage and self._smallest_batch(n_envs) < 2:
            yield (
                "Advantages cannot be normalised over one sample. Raise algo.batch_size or "
                "algo.n_steps, or set algo.normalize_advantage=false."
            )

    def _smallest_batch(self, n_envs: int) -> int:
        return self.n_steps * n_envs


@dataclass(frozen=True)
class ActorCritic(OnPolicy):
    """An on-policy algorithm with one loss for its actor and its critic."""

    ent_coef: Annotated[float, number()]
    vf_coef: NonNegative
    max_grad_norm: Positive


@dataclass(frozen=True)
class A2c(ActorCritic, Sde, RolloutBuffer):
    """Advantage actor-critic."""

    target = "stable_baselines3.A2C"
    fast_class = "a2c.A2C"
    log_interval = 100

    rms_prop_eps: Positive
    use_rms_prop: Flag

    @property
    def default_optimizer(self) -> str:
        return "RMSprop" if self.use_rms_prop else "Adam"


@dataclass(frozen=True)
class Clipped(ActorCritic):
    """The keys that PPO and its variants share."""

    batch_size: Count
    n_epochs: Count
    clip_range: Schedule
    clip_range_vf: Annotated[float | Linear | Named | None, optional(_schedule)]
    target_kl: Annotated[float | None, optional(_positive)]

    def problems(self, n_envs: int) -> Iterator[str]:
        yield from super().problems(n_envs)
        if self.clip_range_vf == 0:
            yield "algo.clip_range_vf=0 would freeze the values. Use null for no clipping."

    def _smallest_batch(self, n_envs: int) -> int:
        return min(self.n_steps * n_envs, self.batch_size)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keys of PPO that SB3 does not have: rsl_rl's recipe, for simulators. None is off."""

    desired_kl: Annotated[float | None, optional(_positive)] = None  # of an adaptive rate; 0.01
    pessimistic_value_clip: MaybeFlag = None
    clip_networks_apart: MaybeFlag = None
    linear_std: MaybeFlag = None
    shuffle_once: MaybeFlag = None
    random_episode_ages: MaybeFlag = None


@dataclass(frozen=True)
class WithRecipe(Clipped, Sde, Recipe):
    """A PPO that can follow that recipe."""

    learning_rate: Annotated[float | Linear | Named | Adaptive, _ppos_rate]  # type: ignore[assignment]
    normalize_advantage: Annotated[bool | str, either(flag, one_of("rollout"))]  # type: ignore[assignment]

    @property
    def follows_recipe(self) -> bool:
        """Whether its update has anything that SB3's does not."""
        flags = self.pessimistic_value_clip, self.clip_networks_apart, self.linear_std
        adaptive = isinstance(self.learning_rate, Adaptive)
        return any((*flags, self.shuffle_once, adaptive, self.normalize_advantage == "rollout"))

    def problems(self, n_envs: int) -> Iterator[str]:
        yield from super().problems(n_envs)
        if self.linear_std and self.use_sde:
            yield "algo.linear_std is for a plain Gaussian, not algo.use_sde. Set it to false."


@dataclass(frozen=True)
class Ppo(WithRecipe, RolloutBuffer):
    """Proximal policy optimisation."""

    target = "stable_baselines3.PPO"
    fast_class = "ppo.PPO"
    recurrent_variant = "ppo_lstm"


_LSTM_KEYS = ("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm")


@dataclass(frozen=True)
class PpoLstm(WithRecipe):
    """PPO with a recurrent policy."""

    target = "sb3_contrib.RecurrentPPO"
    fast_class = "recurrent_ppo.RecurrentPPO"
    recurrent = True
    policy_keys = (*OnPolicy.policy_keys, *_LSTM_KEYS)
    default_width = 256
    policies = (*Algo.policies, "lstm")


@dataclass(frozen=True)
class MaskablePpo(Clipped, RolloutBuffer):
    """PPO that never picks an action which the env has masked."""

    target = "sb3_contrib.MaskablePPO"
    fast_class = "maskable_ppo.MaskablePPO"
    recurrent_variant = "maskable_ppo_lstm"
    uses_masks = True
    policy_keys = ("share_features_extractor", "ortho_init")
    actions = ("Discrete", "MultiDiscrete", "MultiBinary")


@dataclass(frozen=True)
class MaskablePpoLstm(Clipped):
    """PPO with action masks and a recurrent policy."""

    target = "berth.MaskableRecurrentPPO"
    fast_class = "maskable_recurrent_ppo.MaskableRecurrentPPO"
    recurrent = True
    uses_masks = True
    policy_keys = (*MaskablePpo.policy_keys, *_LSTM_KEYS)
    actions = MaskablePpo.actions
    default_width = PpoLstm.default_width
    policies = PpoLstm.policies

    @property
    def contrib(self) -> bool:
        return True


@dataclass(frozen=True)
class Trpo(OnPolicy, Sde, RolloutBuffer):
    """Trust region policy optimisation."""

    target = "sb3_contrib.TRPO"

    batch_size: Count
    cg_max_steps: Count
    cg_damping: NonNegative
    line_search_shrinking_factor: Fraction
    line_search_max_iter: Count
    n_critic_updates: Count
    target_kl: Positive
    sub_sampling_factor: Count

    def problems(self, n_envs: int) -> Iterator[str]:
        yield from super().problems(n_envs)
        if self.sub_sampling_factor >= self.n_steps * n_envs:
            yield "algo.sub_sampling_factor leaves under two samples of a rollout. Lower it."


@dataclass(frozen=True)
class OffPolicy(Algo):
    """An algorithm that learns from a replay buffer."""

    replays = True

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

    @property
    def rollout_steps(self) -> int:
        return self.train_freq[0] if self.train_freq[1] == "step" else 1

    def problems(self, n_envs: int) -> Iterator[str]:
        yield from super().problems(n_envs)
        if self.train_freq[1] == "episode" and n_envs > 1:
            yield "algo.train_freq in episodes needs vecenv.n_envs=1. Or give it in steps."
        timeouts = (self.replay_buffer_kwargs or {}).get("handle_timeout_termination", True)
        if self.optimize_memory_usage and timeouts:
            yield (
                "algo.optimize_memory_usage needs "
                "algo.replay_buffer_kwargs.handle_timeout_termination=false."
            )


@dataclass(frozen=True)
class Dqn(OffPolicy):
    """Deep Q-learning."""

    target = "stable_baselines3.DQN"
    fast_class = "dqn.DQN"
    actions = ("Discrete",)

    tau: Fraction
    target_update_interval: Count
    exploration_fraction: Fraction
    exploration_initial_eps: Fraction
    exploration_final_eps: Fraction
    max_grad_norm: Annotated[float | None, _positive]
    stats_window_size: Count

    def problems(self, n_envs: int) -> Iterator[str]:
        yield from super().problems(n_envs)
        if self.exploration_fraction == 0:
            yield "algo.exploration_fraction must be above 0. Use 1e-9 to start at the final rate."


@dataclass(frozen=True)
class QrDqn(Dqn):
    """DQN with quantile regression."""

    target = "sb3_contrib.QRDQN"
    fast_class = "qrdqn.QRDQN"
    policy_keys = ("n_quantiles",)

    max_grad_norm: Annotated[float | None, optional(_positive)]


@dataclass(frozen=True)
class Continuous(OffPolicy):
    """An off-policy algorithm with an actor and critics, for continuous actions."""

    policy_keys: ClassVar[Names] = ("share_features_extractor", "n_critics")
    actions = ("Box",)
    critic = "qf"

    action_noise: Annotated[Noise | None, optional(_noise)]


@dataclass(frozen=True)
class Ddpg(Continuous):
    """Deep deterministic policy gradient."""

    target = "stable_baselines3.DDPG"
    fast_class = "td3.DDPG"
    default_width = 400

    tau: Fraction


@dataclass(frozen=True)
class Td3(Ddpg):
    """Twin delayed DDPG."""

    target = "stable_baselines3.TD3"
    fast_class = "td3.TD3"

    policy_delay: Count
    target_policy_noise: NonNegative
    target_noise_clip: NonNegative
    stats_window_size: Count


@dataclass(frozen=True)
class Soft(Continuous, Sde):
    """The keys that SAC and its variants share."""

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
    """Soft actor-critic."""

    target = "stable_baselines3.SAC"
    fast_class = "sac.SAC"

    tau: Fraction
    target_update_interval: Count


@dataclass(frozen=True)
class Tqc(Sac):
    """SAC with truncated quantile critics."""

    target = "sb3_contrib.TQC"
    fast_class = "tqc.TQC"
    policy_keys = (*Soft.policy_keys, "n_quantiles")

    top_quantiles_to_drop_per_net: CountOrZero


@dataclass(frozen=True)
class CrossQ(Soft):
    """SAC with batch normalisation in place of target networks."""

    target = "sb3_contrib.CrossQ"
    fast_class = "crossq.CrossQ"
    why_always_eager = "CrossQ's batch renormalisation branches on a tensor's value"
    default_width = 1024
    policies = ("mlp",)

    policy_delay: Count


@dataclass(frozen=True)
class Ars(Algo):
    """Augmented random search."""

    target = "sb3_contrib.ARS"
    population_based = True
    refused_policy_keys = ("features_extractor_", "optimizer_", "normalize_")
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

    def problems(self, n_envs: int) -> Iterator[str]:
        yield from super().problems(n_envs)
        if n_envs > 1:
            yield "ars plays its candidates one after another. Set vecenv.n_envs=1."


@dataclass(frozen=True)
class Custom(Algo):
    """Any class of the user's. What kind of algorithm it is stays open until torch is imported."""

    target = "stable_baselines3.common.base_class.BaseAlgorithm"
    policies = (*Algo.policies, "linear", "lstm")
    is_described = False
    given_by_berth: ClassVar[Names] = ("policy", "env", "device", "seed", "policy_kwargs")

    learning_rate: float = field(default=0.0, init=False, compare=False)  # it is not a key

    def with_traits(self, traits: Mapping[str, object]) -> "Custom":
        """Return a copy that has these values in place of the class variables."""
        described = copy.copy(self)
        vars(described).update(traits, is_described=True)
        return described

    def arguments(self) -> dict[str, object]:
        """Return `kwargs`, with a learning rate such as lin_3e-4 read as a schedule."""
        arguments = dict(self.kwargs or {})
        if isinstance(rate := arguments.get("learning_rate"), str):
            with contextlib.suppress(ValueError):  # the class may know other words
                arguments["learning_rate"] = _schedule(rate)
        if self.replays and isinstance(frequency := arguments.get("train_freq"), list):
            arguments["train_freq"] = tuple(frequency)
        return arguments

    def problems(self, n_envs: int) -> Iterator[str]:
        if not self.class_:
            yield "algo=custom needs your class. Name it, as in algo.class=my_module.MyAlgorithm."
        for name in self.given_by_berth:
            if name in (self.kwargs or {}):
                key = "policy.kwargs" if name == "policy_kwargs" else name
                yield f"algo.kwargs.{name} is given by Berth. Set {key}= instead."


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
    "maskable_ppo_lstm": MaskablePpoLstm,
}


def parse_algo(values: object) -> Algo:
    """Read the `algo` group into the spec that it names."""
    name = str(values.get("name") if isinstance(values, dict) else values)
    if name == CUSTOM:
        return read(Custom, values, "algo.")
    if name not in ALGOS:
        raise RequestError(
            f"There is no algorithm {name}.{suggest(name, ALGOS)} Choose from {', '.join(ALGOS)}; "
            "a file of your own starts from one of them with `defaults: [ppo]`."
        )
    return read(ALGOS[name], values, "algo.")


def algorithms_for(action_space: str) -> str:
    """Name the algorithms that can act in a kind of space, for a message."""
    return " or ".join(name for name, spec in ALGOS.items() if action_space in spec.actions)
