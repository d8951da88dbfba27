"""Other values from some timestep on, as a fork and a `schedule` give a run."""

from collections.abc import Iterator, Mapping

from ..errors import RequestError
from .fields import Mark, is_under
from .presets import default_values
from .resume_overrides import check_same_envs, overridden
from .rules import checked_config
from .schema import Config, Values, laid_over, parse_schedule
from .spelling import flat, spelt

_UNSET = object()
# What a checkpoint's contents depend on, or what only a new model reads.
_FIXED = (
    *("algo.name", "algo.class", "algo.buffer_size", "algo.optimize_memory_usage", "algo.use_sde"),
    *("algo.replay_buffer_class", "algo.rollout_buffer_class", "algo.use_rms_prop"),
    *("algo.linear_std", "algo.zero_policy", "algo.kwargs.buffer_size"),
    *("vecenv.n_envs", "env.frame_stack", "env.adapt_spaces", "env.action_limit"),
    *("policy", "preset", "init_from", "vecnormalize"),
)
_OF_THE_NETWORKS = ("policy.kwargs", "policy.features_extractor_kwargs", "policy.clip_mean")
_SCHEDULED = ("algo", "policy", "env", "vecenv.wrappers", "eval.kwargs", "callbacks", "seed")


def differences(before: Values, after: Values) -> dict[str, tuple[object, object]]:
    """Return the old and the new value of each dotted key that differs. None stands for unset."""
    old, new = (dict(flat(laid_over(default_values(), values))) for values in (before, after))

    def differs(key: str) -> bool:
        one, other = old.get(key, _UNSET), new.get(key, _UNSET)
        if {} in (one, other) and _UNSET in (one, other):
            return False
        return _UNSET in (one, other) or spelt(key, one) != spelt(key, other)

    return {key: (old.get(key), new.get(key)) for key in sorted(old | new) if differs(key)}


def defining_differences(before: Values, after: Values) -> dict[str, tuple[object, object]]:
    """Keep those `differences` that bear on what a run computes."""
    operational = [*Config.keys_with(Mark.OPERATIONAL), "preset", "schedule"]
    found = differences(before, after).items()
    return {key: pair for key, pair in found if not is_under(key, operational)}


def check_can_go_on(before: Values, after: Values) -> None:
    """Refuse values under which a checkpoint would not fit, or that it would silently undo."""
    old, new = checked_config(before), checked_config(after)
    check_same_envs(old, new)
    keys = defining_differences(before, after)
    if fixed := [*_changed_kinds(old, new), *(key for key in keys if _is_fixed(key, new))]:
        key = fixed[0]
        raise RequestError(
            f"{key} cannot change like this once a run has started: its checkpoints hold networks, "
            "buffers and statistics that depend on it. Start a new run, with init_from if the "
            "networks stay the same."
        ).about(key)


def _is_fixed(key: str, config: Config) -> bool:
    """Say whether a key must keep its value for the whole of a run and its forks."""
    if is_under(key, ["policy.optimizer_kwargs"]):
        return False
    if is_under(key, [*_OF_THE_NETWORKS, "env.normalize"]):
        return bool(config.init_from)  # those are the model's, whatever the config says
    return is_under(key, _FIXED)


def values_at(values: Values, timesteps: int) -> Values:
    """Return the values that a run's `schedule` gives it from a timestep on.

    Their own schedule has the entries that are still to come.
    """
    entries = values.get("schedule") or []
    for stage in parse_schedule(entries):
        if stage.timesteps <= timesteps:
            values = overridden(values, stage.changes | {"schedule": values["schedule"][1:]})
    return values


def without_scheduled(values: Values, keys: Mapping[str, object]) -> Values:
    """Take keys out of the schedule, so that it does not undo the values that they are given."""
    entries = []
    for stage in parse_schedule(values.get("schedule") or []):
        if left := {k: v for k, v in stage.changes.items() if not is_under(k, keys)}:
            entries.append({"timesteps": stage.timesteps, **left})
    return values | {"schedule": entries}


def check_schedule(config: Config) -> None:
    """Refuse a schedule that the run could not follow to its end."""
    if config.schedule and config.checkpoint.every == 0:
        raise RequestError("A schedule goes on from checkpoints. Leave checkpoint.every=0 out.")
    before = config.written
    for stage in config.schedule:
        after = values_at(config.written, stage.timesteps)
        try:
            if others := [key for key in stage.changes if not is_under(key, _SCHEDULED)]:
                raise RequestError(f"it can set {', '.join(_SCHEDULED)}, and not {others[0]}.")
            check_can_go_on(before, after)
        except RequestError as error:
            message = f"schedule, at {stage.timesteps:,} steps: {error}"
            raise RequestError(message).about("schedule") from None
        before = after


def _changed_kinds(old: Config, new: Config) -> Iterator[str]:
    """Name the keys that may have another value, but not one of another kind."""
    before, after = _kinds(old), _kinds(new)
    return (key for key in before if before[key] != after[key])


def _kinds(config: Config) -> dict[str, object]:
    normalize = config.env.normalize
    entropy = vars(config.algo).get("ent_coef", (config.algo.kwargs or {}).get("ent_coef"))
    noise = vars(config.algo).get("action_noise")
    return {
        "algo.ent_coef": entropy if isinstance(entropy, str) else "a number",
        "algo.action_noise": noise is not None and noise.type == "ornstein_uhlenbeck",
        "env.normalize": normalize and (normalize.norm_obs, normalize.norm_obs_keys),
        "env.atari": config.env.atari and config.env.atari.screen_size,
        "env.wrappers": [name for name, _ in config.env.wrappers],
        "vecenv.wrappers": [name for name, _ in config.vecenv.wrappers],
    }
