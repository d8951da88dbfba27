"""The typed, frozen config that everything below the commands takes. Defaults are in conf/."""

from dataclasses import dataclass
from typing import Annotated, Any

from app.config.algos import Algo, OffPolicy, OnPolicy, parse_algo
from app.config.device import parse_device
from app.config.fields import (
    Calls,
    Count,
    CountOrZero,
    Flag,
    MaybeArguments,
    MaybeClass,
    MaybeCount,
    MaybeFlag,
    MaybeText,
    Positive,
    Text,
    arguments,
    either,
    flag,
    list_of,
    number,
    one_of,
    optional,
    read,
    text,
    whole,
)

MAX_ENVS = 4096
MAX_WIDTH = 65_536

# Each kind of policy, and how the name of SB3's class for it starts.
POLICY_KINDS = {"mlp": "Mlp", "cnn": "Cnn", "multi_input": "MultiInput", "linear": "Linear"}

MaybeDevice = Annotated[str | None, optional(parse_device)]


def policy_kind(alias: str) -> str | None:
    """From one of SB3's names, such as MlpPolicy or CnnLstmPolicy."""
    stem = alias.lower().removesuffix("policy").removesuffix("lstm")
    return next((kind for kind, start in POLICY_KINDS.items() if start.lower() == stem), None)


def _count_or_auto(high: int, low: int = 1) -> Any:
    parse = either(whole(low, high), one_of("auto"))
    return lambda value: None if str(value).lower() == "auto" else parse(value)


def _seconds_or_auto(value: object) -> object:
    seconds = either(number(0, 86_400), one_of("auto"))(value)
    return None if seconds == "auto" else seconds


@dataclass(frozen=True)
class Devices:
    spec: Annotated[str, parse_device]
    learner: MaybeDevice
    envs: MaybeDevice
    eval: MaybeDevice
    threads: Annotated[int | None, _count_or_auto(1024)]


@dataclass(frozen=True)
class VecEnvConfig:
    name: Annotated[str, one_of("auto", "dummy", "subproc", "native", "envpool")]
    n_envs: Annotated[int, whole(1, MAX_ENVS)]
    workers: Annotated[int | None, _count_or_auto(MAX_ENVS)]
    step_timeout: Annotated[float | None, optional(number(0, above=True))]
    restarts: CountOrZero

    @property
    def batched(self) -> bool:
        """Whether one object steps all the envs."""
        return self.name in ("native", "envpool")


@dataclass(frozen=True)
class Normalize:
    """`VecNormalize`'s arguments. Without a `gamma`, it takes the algorithm's."""

    norm_obs: Flag = True
    norm_reward: Flag = True
    clip_obs: Positive = 10.0
    clip_reward: Positive = 10.0
    gamma: Annotated[float | None, optional(number(0, 1))] = None
    epsilon: Positive = 1e-8
    norm_obs_keys: Annotated[tuple[str, ...] | None, optional(list_of(text))] = None


def _normalize(value: object) -> Normalize | None:
    if isinstance(value, dict):
        return read(Normalize, value, "env.normalize.")
    return Normalize() if flag(value) else None


@dataclass(frozen=True)
class Atari:
    """The standard preprocessing, under the names of SB3's `AtariWrapper`."""

    noop_max: CountOrZero = 30
    frame_skip: Count = 4
    screen_size: Annotated[int, whole(1, 1024)] = 84
    terminal_on_life_loss: Flag = True
    clip_reward: Flag = True
    action_repeat_probability: Annotated[float | None, optional(number(0, 1))] = None


def _atari(value: object) -> Atari | None:
    if isinstance(value, dict):
        return read(Atari, value, "env.atari.")
    return Atari() if flag(value) else None


@dataclass(frozen=True)
class EnvConfig:
    id: Text
    kwargs: Annotated[dict[str, Any], lambda value: arguments({} if value is None else value)]
    wrappers: Calls
    normalize: Annotated[Normalize | None, _normalize]
    frame_stack: Annotated[int, whole(1, 1024)]
    atari: Annotated[Atari | None, _atari] = None
    info_keys: Annotated[tuple[str, ...], list_of(text)] = ()
    adapt_spaces: Flag = False


def _net_arch(value: object) -> list[int] | dict[str, list[int]]:
    layers = list_of(whole(1, MAX_WIDTH))
    if isinstance(value, list) and any(isinstance(part, dict) for part in value):
        if len(value) > 1:
            raise ValueError(
                "layer widths. SB3 no longer shares layers, so repeat them in each network, as in "
                "{pi: [128,64], vf: [128,256]}"
            )
        value = value[0]  # the form of SB3 before 1.8, which it still takes
    if isinstance(value, dict):
        return {name: list(layers(widths)) for name, widths in value.items()}
    if isinstance(value, list):
        return list(layers(value))
    raise ValueError("layer widths, such as [64,64] or {pi: [64], vf: [256]}")


def _numeric_arguments(value: object) -> dict[str, Any]:
    """Optimisers take no text, so a quoted number is a number."""

    def unquoted(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(unquoted, part))
        return either(number(), flag)(part) if isinstance(part, str) else part

    return {key: unquoted(part) for key, part in arguments(value).items()}


@dataclass(frozen=True)
class PolicyConfig:
    """SB3's `policy_kwargs`; None leaves one at SB3's default."""

    name: Annotated[str, one_of("auto", *POLICY_KINDS, "lstm")]
    net_arch: Annotated[list[int] | dict[str, list[int]] | None, optional(_net_arch)]
    activation_fn: MaybeClass
    features_extractor_class: MaybeClass
    features_extractor_kwargs: MaybeArguments
    share_features_extractor: MaybeFlag
    normalize_images: MaybeFlag
    optimizer_class: MaybeClass
    optimizer_kwargs: Annotated[dict[str, Any] | None, optional(_numeric_arguments)]
    ortho_init: MaybeFlag
    log_std_init: Annotated[float | None, optional(number())]
    full_std: MaybeFlag
    use_expln: MaybeFlag
    squash_output: MaybeFlag
    clip_mean: Annotated[float | None, optional(number(0))]
    n_critics: Annotated[int | None, optional(whole(1, 1024))]
    n_quantiles: MaybeCount = None
    lstm_hidden_size: Annotated[int | None, optional(whole(1, MAX_WIDTH))] = None
    n_lstm_layers: MaybeCount = None
    shared_lstm: MaybeFlag = None
    enable_critic_lstm: MaybeFlag = None
    class_: MaybeClass = None
    kwargs: MaybeArguments = None  # any others


@dataclass(frozen=True)
class EngineConfig:
    name: Annotated[str, one_of("fast", "sb3")]
    backend: Annotated[str, one_of("auto", "tape", "eager", "compile")]
    cuda_graphs: Flag


@dataclass(frozen=True)
class EvalConfig:
    every: CountOrZero
    episodes: Annotated[int, whole(1, 100_000)]
    max_steps: Count
    deterministic: Flag
    background: Flag = False
    video: Flag = False


@dataclass(frozen=True)
class CheckpointConfig:
    every: Annotated[int | None, _count_or_auto(10**15, low=0)]
    seconds: Positive
    keep: Count
    grace: Annotated[float | None, _seconds_or_auto]
    replay_steps: CountOrZero


@dataclass(frozen=True)
class Preset:
    name: Text
    source: MaybeText = None  # set by the tuned file that was found, if any
    samples_per_update: Annotated[float | None, optional(number(0))] = None  # as it was tuned


@dataclass(frozen=True)
class TrackerConfig:
    name: Annotated[str, one_of("local", "tensorboard", "wandb")]
    project: MaybeText = None
    entity: MaybeText = None
    group: MaybeText = None
    tags: Annotated[tuple[str, ...], list_of(text)] = ()
    mode: Annotated[str | None, optional(one_of("online", "offline", "disabled"))] = None
    save_model: Flag = False


@dataclass(frozen=True)
class Config:
    total_timesteps: Count
    seed: Annotated[int, whole(0, 2**32 - 1)]
    device: Devices
    vecenv: VecEnvConfig
    env: EnvConfig
    algo: Annotated[Algo, parse_algo]
    policy: PolicyConfig
    engine: EngineConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    preset: Preset
    tracker: TrackerConfig
    callbacks: Calls = ()
    init_from: MaybeText = None
    resume: Flag = False

    @property
    def rounded_timesteps(self) -> int:
        """Where training really ends, since SB3 always finishes a rollout."""
        rollout = self.vecenv.n_envs
        if isinstance(self.algo, OnPolicy):
            rollout *= self.algo.n_steps
        elif isinstance(self.algo, OffPolicy) and self.algo.train_freq[1] == "step":
            rollout *= self.algo.train_freq[0]
        return -(-self.total_timesteps // rollout) * rollout
