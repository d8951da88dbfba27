"""A run from start to end, once its processes have their masks."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from app.algorithms.backends.program import Backend
from app.algorithms.build import build_callbacks, build_model
from app.algorithms.check import disagreement, needs_check
from app.algorithms.device import use_device
from app.algorithms.fit import choose_policy
from app.algorithms.saving import policy_files
from app.algorithms.start import COPY, Start
from app.config.algos import Ars, OnPolicy
from app.config.schema import Config
from app.devices.inventory import Inventory
from app.devices.plan import Choice, Plan
from app.devices.planner import make_plan
from app.envs.group import EnvFailed
from app.envs.pool import Pool
from app.errors import BerthError, RequestError
from app.evaluation.evaluator import Evaluator, LocalEvaluator, RemoteEvaluator
from app.runs.checkpoints import State
from app.runs.folder import RunFolder
from app.runs.signals import GracePeriod
from app.tracking.tracker import open_trackers
from app.training.audit import audit, enforce
from app.training.fillers import ReplaceFillers
from app.training.health import check_buffer_fits, check_not_from_nan, check_weights
from app.training.keeper import Keeper
from app.training.metrics import sb3_logger
from app.training.scoring import Scoring
from app.training.supervisor import Supervisor
from app.training.witness import Witness
from app.vecenv.masked import vec_env_over
from app.vecenv.wrap import wrap

log = logging.getLogger(__name__)


def train(
    config: Config,
    values: dict[str, Any],
    inventory: Inventory,
    folder: RunFolder,
    stop: GracePeriod,
    pool: Pool,
    eval_pool: Pool | None,
    saved: State | None,
) -> None:
    """`values` is the config as the user would write it, for the trackers."""
    with contextlib.ExitStack() as stack:
        envs = wrap(vec_env_over(pool, config), config, training=True)
        start = _read_start(config, folder, resuming=saved is not None)
        config = start.adopted(config) if start else config
        policy = choose_policy(config, envs.observation_space)
        check_buffer_fits(config, envs, inventory)
        plan, backend = _prove_engine(config, _settle(config, inventory, policy), envs)
        log.info("%s\n", plan.table())
        for warning in plan.warnings:
            log.warning("%s", warning)

        evaluator: Evaluator | None = None
        if plan.evaluator is not None:
            evaluator = RemoteEvaluator(config, plan.evaluator)
            stack.callback(evaluator.close)
            evaluator.wait_until_ready()
        elif eval_pool is not None:
            evaluator = LocalEvaluator(config, eval_pool)

        model = build_model(config, envs, policy, plan.learner.torch_device, backend)
        if start and not saved:
            start.load_into(model)
        enforce(audit(model))
        callbacks = build_callbacks(config)
        sources = [pool.observe, *([evaluator.observe] if evaluator else [])]
        witness = Witness(plan, inventory.gpus, folder, sources)
        placement = witness.check()

        trackers = open_trackers(config, values, plan, placement, folder, saved)
        tracker = stack.enter_context(trackers)
        model.set_logger(sb3_logger(tracker, model, config.env.info_keys))
        keeper = Keeper(config, plan, folder, pool)
        scored_at = saved["evaluated_at"] if saved else 0
        scoring = Scoring(config.eval, folder, tracker, evaluator, scored_at)
        supervisor = Supervisor(config, folder, tracker, scoring, witness, keeper, stop, saved)
        if config.vecenv.name == "native" and not isinstance(config.algo, Ars):
            callbacks.insert(0, ReplaceFillers())
        _learn(model, config, folder, [supervisor, *callbacks] if callbacks else supervisor)


def _read_start(config: Config, folder: RunFolder, resuming: bool) -> Start | None:
    if config.init_from is None:
        return None
    original = Path(config.init_from).expanduser()
    if not resuming and original.is_file():
        folder.write_files({COPY: original.read_bytes()})
    return Start.read(config.init_from, folder.path / COPY)


def _learn(model: Any, config: Config, folder: RunFolder, callback: Any) -> None:
    own_logging = {"log_interval": None} if isinstance(config.algo, OnPolicy) else {}
    try:
        model.learn(config.total_timesteps, callback, **own_logging)
    except Exception as error:
        reached = max(model.num_timesteps, folder.record.saved_timesteps)
        folder.record = replace(folder.record, timesteps=reached)
        if "before the end of the first episode" in str(error):
            raise RequestError(
                "HER needs a whole episode first. Raise algo.learning_starts."
            ) from None
        if not isinstance(error, BerthError):
            check_not_from_nan(error, model)
        if not isinstance(error, EnvFailed):
            raise
        if model._n_updates and model.num_timesteps > folder.record.saved_timesteps:
            with contextlib.suppress(BerthError):
                check_weights(model)
                folder.write_files(policy_files(model))
        raise EnvFailed(f"At timestep {model.num_timesteps:,}: {error}") from None


def _settle(config: Config, inventory: Inventory, policy: str) -> Plan:
    """The plan with nothing left open, and this process set up for its part in it."""
    plan = make_plan(config, inventory, policy)
    try:
        use_device(plan.learner)
    except RequestError as error:
        if (config.device.learner or config.device.spec) != "auto" or inventory.grant:
            raise
        log.warning("%s", error)
        why = "auto: torch cannot compute on the GPU"
        plan = replace(plan, learner=replace(plan.learner, device="cpu", why=why))
        if plan.evaluator and config.device.eval in (None, "auto"):
            plan = replace(plan, evaluator=replace(plan.evaluator, device="cpu"))
    return plan


def _prove_engine(config: Config, plan: Plan, envs: VecEnv) -> tuple[Plan, Backend | None]:
    """The fast engine's back end, or None for stock SB3, with the plan to match."""
    if plan.choices["engine"].value != "fast":
        return plan, None
    choices, device = dict(plan.choices), plan.learner.torch_device
    backend = Backend(choices["backend"].value, config.engine.cuda_graphs and device != "cpu")
    while needs_check(backend, device):
        problem = disagreement(config, envs, choices["policy"].value, device, backend)
        if not problem:
            break
        if backend == Backend():
            log.warning("The fast engine failed its check (%s), so stock SB3 trains.", problem)
            del choices["backend"]
            choices["engine"] = Choice("sb3", "the fast engine failed its check on this device")
            return replace(plan, choices=choices), None
        log.warning("The back end that was asked for failed its check (%s); trying eager.", problem)
        backend, choices["backend"] = (
            Backend(),
            Choice("eager", "the one asked for failed its check"),
        )
    return replace(plan, choices=choices), backend
