"""What `evaluate` and `export` share: a saved policy, and its envs under a device plan."""

import argparse
import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.changes import values_at
from ..config.fields import Mark, is_under, leaves
from ..config.files import read_hydras_copy
from ..config.presets import default_values
from ..config.resume_overrides import overridden
from ..config.rules import checked_config
from ..config.schema import Config, Values, laid_over
from ..config.suites import is_atari
from ..devices.allocation import lease_gpus, request_devices
from ..devices.inventory import take_inventory
from ..devices.planner import eval_envs, make_plan, settle
from ..devices.rendering import probe_rendering
from ..devices.verification import PlacementMonitor
from ..envs.pool import start_pool
from ..envs.protocols import Pool
from ..envs.time_limits import LIMIT, check_not_cut_short
from ..errors import RequestError, suggest
from ..hydra_adapter.job_settings import kept_variables, stored_code
from ..hydra_adapter.overrides import parse_overrides, quoted
from ..hydra_adapter.request import CommandLine, check_request, check_values
from ..metric_names import EVAL_RETURN
from ..models.model_file import ModelFile, class_name
from ..process.parent import set_as_users, set_planned_variables
from ..stored.checkpoints import Checkpoints
from ..stored.folder import RECORD
from ..stored.journal import JOURNAL
from ..stored.run_status import model_timesteps

if TYPE_CHECKING:
    from ..sb3.loading import SavedModel

log = logging.getLogger(__name__)

_KEYS = ("model", "video", "vecnormalize", *Config.keys_with(Mark.EVALUATION))
# Episodes are drawn from the seed, and a run's own seed gives those that chose its best policy.
UNSEEN_SEED = 1_000_003
_ANYWHERE = {"spec": "auto", "learner": None, "envs": None, "eval": None, "threads": "auto"}


@dataclass(frozen=True)
class SavedPolicy:
    """One of a run's policies, and the config to play it under."""

    run: Path
    model: str  # "last", "best", or a checkpoint's timesteps
    config: Config
    file: Path | None = None  # an SB3 file that is none of those; `run` may then be just its folder
    unseen: bool = True  # whether its episodes are others than those that chose best/
    changes: Values = field(default_factory=dict)  # the overrides that bear on its score
    code_hash: str | None = None  # of the user's code that it plays with
    in_run: bool = False
    own_env: bool = False  # whether it is played on the env that it was trained on


def policy_parser(
    command: str, description: str | None, what: str, finding: Callable[[str], Path]
) -> argparse.ArgumentParser:
    """Make the argument parser of a command that takes a saved policy, by `finding` it."""
    parser = argparse.ArgumentParser(prog=f"berth {command}", description=description)
    parser.add_argument("run", type=finding, metavar="RUN", help=what)
    parser.add_argument("overrides", nargs="*", help=f"key=value, for: {', '.join(_KEYS)}")
    return parser


def read_request(path: Path, overrides: list[str]) -> SavedPolicy:
    """Find the policy that a path points at, and apply the user's overrides to its run's config."""
    path = path.absolute()
    if (found := _find_run(path)) is None:
        return _read_file_request(path, overrides)
    run, model = found
    file = path if model == path.name and path.is_file() else None
    changes = parse_overrides(overrides)
    for key in changes:
        if not is_under(key, _KEYS):
            hint = suggest(key, _KEYS) or suggest(f"eval.{key}", _KEYS)
            raise RequestError(f"{key} is not for a saved policy.{hint} Use: {', '.join(_KEYS)}.")
    if "vecnormalize" in changes and not file:
        raise RequestError(f"vecnormalize is for a model's file, and {run} has its own statistics.")
    model = str(changes.pop("model", model))
    stored: Any = _config_of(run)
    stored = values_at(stored, (int(model) if model.isdecimal() else model_timesteps(run)) - 1)
    # Where it trained says nothing about this node.
    fresh: Values = {"device": _ANYWHERE, "tracker.name": "local", "vecenv.workers": "auto"}
    fresh |= {"eval.video": changes.pop("video", False), "callbacks": [], "vecnormalize": None}
    fresh |= {"eval.shared": False, "schedule": [], "eval.metric": EVAL_RETURN}
    fresh["env.info_keys"] = list(checked_config(stored).env.info_keys)  # with the metric's own
    snapshot = checked_config(
        overridden(stored, {"snapshot": changes.get("snapshot", True)})
    ).snapshot
    code_hash = stored_code(run, run, overridden(stored, changes)).to_play(snapshot)
    set_as_users(kept_variables(run, stored))
    # What the run was evaluated on becomes its env, so that what is typed here wins over it.
    own = checked_config(overridden(stored, fresh))
    fresh |= {"env.id": own.eval_env.id, "eval.env": None, "eval.kwargs": {}}
    fresh["env.kwargs"] = laid_over(stored["env"]["kwargs"] or {}, own.eval.kwargs)
    fresh["seed"] = UNSEEN_SEED + (own.seed == UNSEEN_SEED)
    config = check_values(overridden(overridden(stored, fresh), changes), run)
    if any(key.endswith(LIMIT) for key in changes):
        check_not_cut_short(config.eval_env)
    bearing = {k: v for k, v in changes.items() if is_under(k, ("env", "eval", "vecenv.wrappers"))}
    unseen = config.seed != own.seed
    on_own_env = config.env.id == own.env.id
    facts = file, unseen, bearing, code_hash
    return SavedPolicy(run, model, _as_evaluation(config), *facts, in_run=True, own_env=on_own_env)


def _read_file_request(file: Path, overrides: list[str]) -> SavedPolicy:
    """Compose a config for an SB3 file that is no run's, from the overrides and the file itself."""
    model, typed = ModelFile.read(file), parse_overrides(overrides)
    names_env = bool(typed.keys() & {"env.id", "experiment"})
    if not names_env and "env.id" not in model.settings:
        raise RequestError(f"An SB3 file does not say which env it is for. Add env=... for {file}.")
    if "model" in typed:
        raise RequestError(
            f"model= chooses among a run's policies, and {file} is one. Leave it out."
        )
    own = [f"eval.{o.lstrip('+')}" if o.lstrip("+").startswith("video=") else o for o in overrides]
    own = [each for each in own if each.lstrip("+").partition("=")[0] != "vecnormalize"]
    implied = [f"algo={model.algo}", f"seed={UNSEEN_SEED}"]
    if not names_env:
        implied.append(f"env={quoted(model.settings['env.id'])}")
    # Only an Atari game's frame stacking can be taken for granted.
    if not is_atari(str(typed.get("env.id", model.settings.get("env.id")))):
        implied.append("preset=none")
    config = check_request(CommandLine([*implied, *own]).compose())
    changes = _taken_over(model, config, typed) | {"vecnormalize": typed.get("vecnormalize")}
    config = check_values(overridden(config.written, changes), file.parent)
    return SavedPolicy(file.parent, file.name, _as_evaluation(config), file)


def _taken_over(model: ModelFile, config: Config, typed: Values) -> Values:
    """Return those of the model's own settings for which the user has given no others."""
    saved, given = dict(model.settings), dict(leaves(config.written))
    saved_id = saved.pop("env.id", config.env.id)
    kwargs = saved.pop("env.kwargs", None)
    defaults = dict(leaves(default_values()))
    if is_atari(config.env.id):
        defaults["env.frame_stack"] = given["env.frame_stack"]  # which is only the preset's
    frames = saved.get("env.frame_stack", 1)
    if model.carries_interface and typed.get("env.frame_stack", frames) != frames:
        raise RequestError(
            f"{model.path} was trained on {frames} stacked frame(s), and env.frame_stack is "
            f"{config.env.frame_stack}. Leave it out."
        )
    taken = {}
    for key, value in saved.items():
        is_typed = any(is_under(each, [key]) for each in typed)
        if not is_typed and key in given and given[key] == defaults[key] != value:
            taken[key] = value
    if kwargs and class_name(saved_id) == class_name(config.env.id):
        taken["env.kwargs"] = laid_over(kwargs, config.env.kwargs)
    if taken:
        log.info("From %s: %s.", model.source, ", ".join(f"{k}={v}" for k, v in taken.items()))
    return taken


@contextlib.contextmanager
def loaded(saved: SavedPolicy) -> Iterator[tuple["SavedModel", Pool, PlacementMonitor]]:
    """Place this process and the envs, load the policy, and at the end verify their placement."""
    config, inventory = saved.config, take_inventory()
    allocation = lease_gpus(request_devices(config, inventory), inventory, saved.run)
    plan = make_plan(config, inventory, allocation, probe_rendering, training=False)
    setup = settle(config, plan, plan.expected.policy or "mlp")  # it matters only for the threads
    set_planned_variables(plan.learner.variables)
    log.info("%s\n", plan.table(setup))
    for warning in plan.warnings:
        log.warning("%s", warning)
    count = config.vecenv.n_envs
    with start_pool(config, count, plan.workers, training=False, cores=allocation.cores) as pool:
        from ..sb3.build import set_up_torch  # only now, since torch must wait for the mask
        from ..sb3.loading import load_file, load_saved

        placement = PlacementMonitor(plan, setup, inventory.gpus, [pool.observe])
        device = set_up_torch(plan.learner, setup)
        if saved.file:
            yield load_file(saved.file, config, device), pool, placement
        else:
            yield load_saved(saved.run, saved.model, config, device), pool, placement
        placement.check()


def _config_of(run: Path) -> Values | None:
    own = Checkpoints(run).read_config()
    return own or (read_hydras_copy(run) if (run / RECORD).exists() else None)


def _find_run(path: Path) -> tuple[Path, str] | None:
    """The run, and the policy in it that the path points at. None for a file outside any run."""
    for run in (path, *path.parents[:3]):
        if path.exists() and _config_of(run) is not None:
            inside = path.relative_to(run).parts
            if inside[:1] == ("checkpoints",) and len(inside) == 2:
                return run, path.stem
            if inside[:1] == ("policies",) and inside[2:] in ((), ("model.zip",)) and inside[1:]:
                return run, inside[1]
            if path.suffix == ".zip" and inside not in (("model.zip",), ("best", "model.zip")):
                return run, path.name  # such as one that a callback saved
            return run, "best" if "best" in inside else "last"
    if path.is_file():
        return None
    kind = "is a sweep. Name one of its jobs" if (path / JOURNAL).exists() else "holds no run"
    raise RequestError(f"{path} {kind}; `berth ls` lists the runs under a folder.")


def _as_evaluation(config: Config) -> Config:
    """A config whose plan is an evaluation's: the policy in the learner's place, and its envs."""
    devices, vecenv, count = config.device, config.vecenv, eval_envs(config)
    if devices.eval:
        devices = replace(devices, spec=devices.eval, eval=None)
    if (devices.learner or devices.spec) == "auto":  # it takes the CPU no time to act
        devices = replace(devices, learner="cpu")
    workers = vecenv.workers and min(vecenv.workers, count)
    return replace(
        config,
        device=devices,
        env=config.eval_env,
        vecenv=replace(vecenv, n_envs=count, workers=workers, restarts=0),
        eval=replace(config.eval, every=0),
        engine=replace(config.engine, name="sb3"),
    )
