"""The typed, frozen config of a run. The defaults are in conf/."""

import functools
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from ..metric_names import EVAL_METRICS, EVAL_RETURN
from .algorithms import ALGOS, Algo, parse_algo
from .fields import (
    Calls,
    Count,
    CountOrZero,
    Flag,
    Mark,
    MaybeArguments,
    MaybeClass,
    MaybeCount,
    MaybeFlag,
    MaybeText,
    Parser,
    Positive,
    Text,
    arguments,
    either,
    flag,
    leaves,
    list_of,
    listed_gpus,
    marked_keys,
    number,
    one_of,
    optional,
    parse_device,
    parse_devices,
    read,
    text,
    whole,
    whole_keys,
)
from .variables import REFERENCE, map_texts

Values = dict[str, Any]  # a config as plain, nested values

MAX_ENVS = 4096
MAX_BATCHED_ENVS = 65_536
MAX_WIDTH = 65_536
MAX_RANKS = 1024
USUAL_MAX_STEPS = 27_000  # `eval.max_steps=auto`, unless the env declares a longer limit
USUAL_EVAL_EVERY = 25_000  # what `eval.every=auto` stands for, at the least

# Each group, and the key under it that holds its option.
GROUPS = {"device": "spec", "env": "id"} | dict.fromkeys(
    ("vecenv", "policy", "algo", "preset", "engine", "tracker"), "name"
)
# Each kind of policy, and how the name of SB3's class for it starts.
POLICY_KINDS = {"mlp": "Mlp", "cnn": "Cnn", "multi_input": "MultiInput", "linear": "Linear"}

_PLACEMENT = Mark.OPERATIONAL | Mark.EVALUATION
_LABEL = Mark.OPERATIONAL | Mark.PERSONAL
MaybeDevice = Annotated[str | None, optional(parse_device)]
EnvArguments = Annotated[
    dict[str, Any], lambda v: arguments({} if v is None else v), Mark.EVALUATION
]
# A stored config keeps this unresolved, and it is filled in only as a job starts. That way a run
# can be moved, and the configs of two seeds do not differ in their folders.
RUN_FOLDER = "${hydra:runtime.output_dir}"


def policy_kind(alias: str) -> str | None:
    """Return the kind of policy for an SB3 name such as CnnLstmPolicy, or None if it is unknown."""
    stem = alias.lower().removesuffix("policy").removesuffix("lstm")
    return next((kind for kind, start in POLICY_KINDS.items() if start.lower() == stem), None)


def parse_snapshot(value: object) -> bool | str:
    """Parse `snapshot`: true, false, "original" or "current"."""
    parsed: bool | str = either(flag, one_of("original", "current"))(value)
    return parsed


def _or_auto(parser: Parser) -> Parser:
    """Make a parser that reads `auto` as None."""
    parse = either(parser, one_of("auto"))
    return lambda value: None if str(value).lower() == "auto" else parse(value)


def _eval_every(value: object) -> int:
    every = _or_auto(whole(0))(value)
    return USUAL_EVAL_EVERY if every is None else int(every)


def _flag_or(schema: type, key: str) -> Parser:
    """Make a parser of false, true (the schema's defaults), or the schema's own keys."""

    def parse(value: object) -> object:
        if isinstance(value, dict):
            return read(schema, value, f"{key}.")
        return schema() if flag(value) else None

    return parse


@dataclass(frozen=True)
class Devices:
    """The `device` group: the whole job's device (`spec`), and any role's own."""

    spec: Annotated[str, parse_devices]
    learner: MaybeDevice
    envs: MaybeDevice
    eval: MaybeDevice
    threads: Annotated[int | None, _or_auto(whole(1, 1024))]
    share: Flag = False  # whether it may run on a card that another job has leased
    count: Annotated[int | None, _or_auto(whole(1, MAX_RANKS))] = None
    collectives: Annotated[str, one_of("auto", "nccl", "gloo")] = "auto"

    @property
    def ranks(self) -> int:
        """How many learners the run has."""
        return self.count or len(listed_gpus(self.spec)) or 1


@dataclass(frozen=True)
class VecEnvConfig:
    """The `vecenv` group: how many training envs there are, and how they are stepped."""

    name: Annotated[str, one_of("auto", "dummy", "subproc", "native", "envpool"), _PLACEMENT]
    n_envs: Annotated[int, whole(1, MAX_BATCHED_ENVS)]
    workers: Annotated[int | None, _or_auto(whole(1, MAX_ENVS)), _PLACEMENT]
    step_timeout: Annotated[float | None, optional(number(0, above=True)), Mark.OPERATIONAL]
    restarts: Annotated[CountOrZero, Mark.OPERATIONAL]
    wrappers: Annotated[Calls, Mark.EVALUATION] = ()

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


@dataclass(frozen=True)
class Atari:
    """Atari's standard preprocessing, with the argument names of SB3's `AtariWrapper`."""

    noop_max: CountOrZero = 30
    frame_skip: Count = 4
    screen_size: Annotated[int, whole(1, 1024)] = 84
    terminal_on_life_loss: Flag = True
    clip_reward: Flag = True
    action_repeat_probability: Annotated[float | None, optional(number(0, 1))] = None


@dataclass(frozen=True)
class EnvConfig:
    """The `env` group: which env to make, and what to wrap it in."""

    id: Annotated[Text, Mark.EVALUATION]
    kwargs: EnvArguments
    wrappers: Annotated[Calls, Mark.EVALUATION]
    normalize: Annotated[Normalize | None, _flag_or(Normalize, "env.normalize")]
    frame_stack: Annotated[int, whole(1, 1024)]
    atari: Annotated[Atari | None, _flag_or(Atari, "env.atari")] = None
    info_keys: Annotated[tuple[str, ...], list_of(text), Mark.EVALUATION] = ()
    adapt_spaces: Flag = False
    action_limit: Annotated[float | None, optional(number(0, above=True))] = None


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
        networks = {}
        for name, widths in value.items():
            try:
                networks[name] = list(layers(widths))
            except ValueError as expected:
                raise ValueError(f"{expected} in its key {name}, which has {widths}") from None
        return networks
    if isinstance(value, list):
        return list(layers(value))
    raise ValueError("layer widths, such as [64,64] or {pi: [64], vf: [256]}")


def _keys(value: object) -> tuple[str, ...]:
    if not (keys := list_of(text)(value if isinstance(value, list) else [value])):
        raise ValueError("at least one key of the observations")
    return tuple(keys)


Keys = Annotated[tuple[str, ...] | None, optional(_keys)]


def _numeric_arguments(value: object) -> dict[str, Any]:
    """Parse an optimiser's arguments. They are never text, so a quoted number is a number."""

    def unquoted(part: object) -> object:
        if isinstance(part, list):
            return list(map(unquoted, part))
        return either(number(), flag)(part) if isinstance(part, str) else part

    return {key: unquoted(part) for key, part in arguments(value).items()}


@dataclass(frozen=True)
class PolicyConfig:
    """The `policy` group: its kind and SB3's `policy_kwargs`. None leaves one at SB3's default."""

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
    actor_obs: Keys = None
    critic_obs: Keys = None
    class_: MaybeClass = None
    kwargs: MaybeArguments = None  # any others


@dataclass(frozen=True)
class EngineConfig:
    """The `engine` group: whether the fast engine or stock SB3 trains, and on which back end."""

    name: Annotated[str, one_of("fast", "sb3")]
    backend: Annotated[str, one_of("auto", "native", "tape", "eager", "compile"), Mark.OPERATIONAL]
    cuda_graphs: Annotated[Flag, Mark.OPERATIONAL]


def _metric(value: object) -> str:
    """Parse a key of metrics.jsonl. One of evaluation's own may lack its `eval/`."""
    name = text(value)
    if f"eval/{name}" in EVAL_METRICS or name.startswith("info/"):
        return f"eval/{name}"
    return name


@dataclass(frozen=True)
class EvalConfig:
    """The `eval` group: how often the policy is evaluated, and on how many episodes."""

    every: Annotated[int, _eval_every, Mark.OPERATIONAL | Mark.SCORING]
    episodes: Annotated[int, whole(1, 100_000), Mark.EVALUATION]
    max_steps: Annotated[int | None, _or_auto(whole(1)), Mark.EVALUATION]
    deterministic: Annotated[Flag, Mark.EVALUATION]
    background: Annotated[Flag, Mark.OPERATIONAL] = False
    shared: Annotated[Flag, Mark.OPERATIONAL] = False  # on the training simulator
    video: Annotated[Flag, Mark.OPERATIONAL] = False
    env: Annotated[MaybeText, Mark.EVALUATION] = None  # in place of env.id
    kwargs: EnvArguments = field(default_factory=dict)  # laid over env.kwargs
    metric: Annotated[str, _metric] = EVAL_RETURN  # what chooses best/, and what tuning optimises
    lower_is_better: Flag = False

    @property
    def sign(self) -> int:
        """What a score is multiplied by, for more to be better."""
        return -1 if self.lower_is_better else 1


@dataclass(frozen=True)
class CheckpointConfig:
    """The `checkpoint` group: when a run saves its state, and how many checkpoints it keeps."""

    every: Annotated[int | None, _or_auto(whole(0))]
    seconds: Positive
    keep: Count
    grace: Annotated[float | None, _or_auto(number(0, 86_400))]
    replay_steps: CountOrZero
    replay: Annotated[bool | None, _or_auto(flag)] = None  # None: into the standard suites alone


@dataclass(frozen=True)
class Preset:
    """The `preset` group: where the run's default hyperparameters come from."""

    name: Text
    source: MaybeText = None  # set by the tuned file that was found, if any
    samples_per_update: Annotated[float | None, optional(number(0))] = None  # the preset's own


def _trackers(value: object) -> tuple[str, ...]:
    names = list_of(one_of("local", "tensorboard", "wandb"))
    return tuple(dict.fromkeys(names(value if isinstance(value, list) else [value])))


@dataclass(frozen=True)
class TrackerConfig:
    """The `tracker` group: where metrics are sent. Every key but `name` is for W&B."""

    name: Annotated[tuple[str, ...], _trackers]  # one or several
    project: MaybeText = None
    entity: MaybeText = None
    group: MaybeText = None
    tags: Annotated[tuple[str, ...], list_of(text)] = ()
    mode: Annotated[str | None, optional(one_of("online", "offline", "disabled"))] = None
    save_model: Flag = False


def parse_tags(value: object) -> tuple[str, ...]:
    """Parse `tags`: a list of them, or one."""
    return tuple(dict.fromkeys(list_of(text)(value if isinstance(value, list) else [value])))


@dataclass(frozen=True)
class Stage:
    """An entry of `schedule`: the values that a run takes on at a timestep, by dotted key."""

    timesteps: int
    changes: Values


def parse_schedule(value: object) -> tuple[Stage, ...]:
    """Parse `schedule`."""
    stages: list[Stage] = []
    for entry in list_of(arguments)(value):
        changes = dict(leaves(entry))
        if "timesteps" not in changes:
            raise ValueError("entries such as {timesteps: 5e4, algo.learning_rate: 1e-4}")
        timesteps = whole(1)(changes.pop("timesteps"))
        if stages and timesteps <= stages[-1].timesteps:
            raise ValueError("entries in the order of their timesteps, with one for each")
        stages.append(Stage(timesteps, changes))
    return tuple(stages)


@dataclass(frozen=True)
class Config:
    """Everything that a run is asked to do. A key with no `Mark` defines the experiment."""

    total_timesteps: Annotated[Count, Mark.RESUMABLE | Mark.SCORING]
    seed: Annotated[int, whole(0, 2**32 - 1), Mark.INCIDENTAL | Mark.EVALUATION]
    device: Annotated[Devices, _PLACEMENT | Mark.PERSONAL]
    vecenv: VecEnvConfig
    env: EnvConfig
    algo: Annotated[Algo, parse_algo]
    policy: PolicyConfig
    engine: EngineConfig
    eval: EvalConfig
    checkpoint: Annotated[CheckpointConfig, Mark.OPERATIONAL]
    preset: Annotated[Preset, Mark.INCIDENTAL | Mark.PERSONAL]
    tracker: Annotated[TrackerConfig, Mark.OPERATIONAL | Mark.PERSONAL]
    name: Annotated[MaybeText, _LABEL] = None
    tags: Annotated[tuple[str, ...], parse_tags, _LABEL] = ()
    callbacks: Calls = ()
    schedule: Annotated[tuple[Stage, ...], parse_schedule] = ()
    init_from: MaybeText = None
    vecnormalize: MaybeText = None  # that model's statistics: a path, "none", or None to find them
    resume: Annotated[Flag, Mark.OPERATIONAL | Mark.PERSONAL] = False
    snapshot: Annotated[bool | str, parse_snapshot, _PLACEMENT | Mark.PERSONAL] = True
    # The plain values that it was read from, which is the form that is stored and shown.
    written: Values = field(default_factory=dict, compare=False, repr=False)
    folder: Path | None = field(default=None, compare=False)  # the run's, once that is filled in

    @classmethod
    def keys_with(cls, mark: Mark) -> list[str]:
        """List the dotted keys that carry a mark."""
        return marked_keys(cls, mark)

    @property
    def eval_env(self) -> EnvConfig:
        """The env that the policy is evaluated on."""
        kwargs = laid_over(self.env.kwargs, self.eval.kwargs)
        return replace(self.env, id=self.eval.env or self.env.id, kwargs=kwargs)

    @property
    def rounded_timesteps(self) -> int:
        """The timestep at which training really ends, since SB3 always finishes a rollout."""
        rollout = self.vecenv.n_envs * self.algo.rollout_steps
        return -(-self.total_timesteps // rollout) * rollout


def is_count(key: str) -> bool:
    """Say whether a key, with or without its groups, takes a whole number."""
    return "kwargs" not in key and key.lstrip("+").rpartition(".")[2] in _counts()


@functools.cache
def _counts() -> set[str]:
    others = {"n_timesteps", "train_freq", "timesteps"}  # RL Zoo's, and a schedule's
    return others.union(whole_keys(Config), *map(whole_keys, ALGOS.values()))


def laid_over(below: Values, above: Values) -> Values:
    """Merge two nested mappings. The values of `above` win."""
    both = (k for k in above if isinstance(above[k], dict) and isinstance(below.get(k), dict))
    return below | above | {key: laid_over(below[key], above[key]) for key in both}


def with_folder(values: Any, folder: Path) -> Any:
    """Return a copy of a plain config, with the run's folder in place of `RUN_FOLDER`."""
    return map_texts(values, lambda text: text.replace(RUN_FOLDER, str(folder)))


def escaped(text: str) -> str:
    """Escape resolved text for OmegaConf, which then resolves only what a stored config leaves."""
    kept = re.compile(f"{re.escape(RUN_FOLDER)}|{REFERENCE.pattern}|(?P<other>\\$\\{{)")
    return kept.sub(lambda match: "\\${" if match["other"] else match[0], text)
