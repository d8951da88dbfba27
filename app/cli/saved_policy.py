"""What `evaluate` and `export` share: a saved policy, and its envs under a device plan."""

import argparse
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.fields import Mark, is_under
from ..config.files import read_hydras_copy
from ..config.resume_overrides import overridden
from ..config.schema import Config, with_folder
from ..devices.claim import claim
from ..devices.cuda import observe
from ..devices.device_plan import Plan
from ..devices.inventory import take_inventory
from ..devices.learner_setup import policy_in_advance
from ..devices.planner import eval_envs, make_plan
from ..devices.resolve import with_rendering
from ..devices.verification import verify
from ..envs.pool import start_pool
from ..envs.protocols import Pool
from ..errors import BerthError, RequestError, suggest
from ..hydra_adapter.job_settings import kept_variables
from ..hydra_adapter.overrides import parse_overrides
from ..hydra_adapter.request import check_values, look_where_it_ran
from ..process.parent import set_as_users, set_planned_variables
from ..runs.checkpoints import Checkpoints
from ..runs.folder import RECORD
from ..runs.journal import JOURNAL

log = logging.getLogger(__name__)

_KEYS = ("model", "video", *Config.keys_with(Mark.EVALUATION))
_ANYWHERE = {"spec": "auto", "learner": None, "envs": None, "eval": None, "threads": "auto"}


@dataclass(frozen=True)
class SavedPolicy:
    run: Path
    model: str  # "last", "best", or a checkpoint's timesteps
    config: Config


def policy_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"berth {command}", description=description)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or its best/")
    parser.add_argument("overrides", nargs="*", help=f"key=value, for: {', '.join(_KEYS)}")
    return parser


def read_request(path: Path, overrides: list[str]) -> SavedPolicy:
    run, model = _find_run(path.absolute())
    changes = parse_overrides(overrides)
    for key in changes:
        if not is_under(key, _KEYS):
            hint = suggest(key, _KEYS) or suggest(f"eval.{key}", _KEYS)
            raise RequestError(f"{key} is not for a saved policy.{hint} Use: {', '.join(_KEYS)}.")
    model = str(changes.pop("model", model))
    stored: Any = _config_of(run)
    # Where it trained says nothing about this node.
    fresh = {"device": _ANYWHERE, "tracker.name": "local", "vecenv.workers": "auto"}
    fresh |= {"eval.video": changes.pop("video", False), "callbacks": []}
    look_where_it_ran(run)
    set_as_users(kept_variables(run, stored))
    config = check_values(with_folder(overridden(overridden(stored, fresh), changes), run))
    return SavedPolicy(run, model, _as_evaluation(config))


@contextlib.contextmanager
def running(saved: SavedPolicy) -> Iterator[tuple[Plan, Pool]]:
    """Give this process and the envs their devices, and at the end hold them to it."""
    config = saved.config
    inventory = with_rendering(config, claim(config, take_inventory(), saved.run))
    plan = make_plan(config, inventory, policy_in_advance(config) or "mlp")  # only for its threads
    set_planned_variables(plan.learner.variables)
    why = plan.learner.why.replace("device.learner=cpu", "the CPU, unless a GPU is asked for")
    plan = replace(plan, learner=replace(plan.learner, name="policy", why=why), choices={})
    log.info("%s\n", plan.table())
    for warning in plan.warnings:
        log.warning("%s", warning)
    count = config.vecenv.n_envs
    with start_pool(config, count, plan.workers, training=False, cores=plan.cores) as pool:
        yield plan, pool
        verdict = verify(plan, {"policy": observe(), **pool.observe()}, inventory.gpus)
    for doubt in verdict.doubts:
        log.warning("%s", doubt)
    if verdict.violations:
        raise BerthError("\n".join(verdict.violations))


def _config_of(run: Path) -> dict[str, Any] | None:
    own = Checkpoints(run).read_config()
    return own or (read_hydras_copy(run) if (run / RECORD).exists() else None)


def _find_run(path: Path) -> tuple[Path, str]:
    """The run, and the policy in it that the path points at."""
    for run in (path, *path.parents[:2]):
        if path.exists() and _config_of(run) is not None:
            inside = path.relative_to(run).parts
            return run, "best" if "best" in inside else path.stem if len(inside) == 2 else "last"
    kind = "is a sweep. Name one of its jobs" if (path / JOURNAL).exists() else "holds no run"
    raise RequestError(f"{path} {kind}; `berth status` lists the runs under a folder.")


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
        vecenv=replace(vecenv, n_envs=count, workers=workers, restarts=0),
        eval=replace(config.eval, every=0),
        engine=replace(config.engine, name="sb3"),
    )
