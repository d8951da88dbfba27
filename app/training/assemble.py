"""A run from start to end, once its processes have their masks."""

import contextlib
import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..algorithms.build import build_callbacks, build_model, use_device
from ..algorithms.compatibility import choose_policy
from ..algorithms.saving import policy_files
from ..algorithms.startup_check import disagreement, needs_check
from ..algorithms.warm_start import WARM_START_COPY, WarmStart
from ..config.algorithms import OnPolicy
from ..config.schema import Config
from ..devices.device_plan import Plan
from ..devices.inventory import Inventory
from ..devices.learner_setup import uses_graphs
from ..devices.planner import make_plan
from ..devices.verification import PlacementMonitor
from ..engine.base import FastAlgorithm
from ..engine.program import Backend
from ..envs.failures import EnvFailed
from ..envs.protocols import Pool
from ..envs.vecenv import vec_env_over, wrap
from ..errors import BerthError, RequestError
from ..process.signals import GracePeriod
from ..runs.checkpoints import State
from ..runs.folder import RunFolder
from ..runs.run_status import model_timesteps
from ..tracking.wandb import needing_wandb
from .audit import audit, enforce
from .checkpointer import Checkpointer
from .health import check_buffer_fits, check_not_from_nan, check_weights
from .logger import tracking
from .periodic_evaluation import Evaluator, LocalEvaluator, PeriodicEvaluation, RemoteEvaluator
from .reset_steps import ReplaceResetSteps
from .trainer import Trainer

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
        plan = _settle(config, inventory, policy)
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

        model = build_model(
            config, envs, policy, plan.learner.torch_device, _planned_backend(config, plan)
        )
        if start and not saved:
            start.load_into(model, config.env.id)
        enforce(audit(model))
        if isinstance(model, FastAlgorithm):
            _prove_engine(model, config, policy)
            plan = functools.reduce(Plan.after, model.engine_changes, plan)
        sources = [pool.observe, *([evaluator.observe] if evaluator else [])]
        witness = PlacementMonitor(plan, inventory.gpus, folder, sources)
        placement = witness.check()
        if isinstance(model, FastAlgorithm):
            model.on_engine_change = witness.note

        described = {**values, "plan": placement}
        tracker = stack.enter_context(tracking(model, config, described, plan, folder, saved))
        with needing_wandb(config.tracker):  # W&B's own callback looks for an open run
            callbacks = build_callbacks(config)
        keeper = Checkpointer(config, plan, folder, pool)
        scored_at = saved["evaluated_at"] if saved else 0
        scoring = PeriodicEvaluation(config.eval, folder, tracker, evaluator, scored_at)
        supervisor = Trainer(config, folder, tracker, scoring, witness, keeper, stop, saved)
        if config.vecenv.name == "native" and not config.algo.population_based:
            callbacks.insert(0, ReplaceResetSteps())
        _learn(model, config, folder, supervisor.around(callbacks))


def _read_start(config: Config, folder: RunFolder, resuming: bool) -> WarmStart | None:
    if config.init_from is None:
        return None
    original = Path(config.init_from).expanduser()
    if not resuming and original.is_file():
        folder.write_files({WARM_START_COPY: original.read_bytes()})
    return WarmStart.read(config.init_from, folder.path / WARM_START_COPY)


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
        later = model.num_timesteps > max(
            folder.record.saved_timesteps, model_timesteps(folder.path)
        )
        if model._n_updates and later and not folder.extends_finished_run:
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
        plan = make_plan(config, inventory, policy, gpu_computes=False)
        use_device(plan.learner)
    return plan


def _planned_backend(config: Config, plan: Plan) -> Backend | None:
    if plan.choices["engine"].value != "fast":
        return None
    return Backend(plan.choices["backend"].value, uses_graphs(config, plan.learner.device))


def _prove_engine(model: FastAlgorithm, config: Config, policy: str) -> None:
    """Step down until the engine agrees with SB3 on this device."""
    while model.backend and needs_check(model.backend, str(model.device)):
        assert model.env is not None
        problem = disagreement(config, model.env, policy, str(model.device), model.backend)
        if not problem:
            break
        slower = None if model.backend == Backend() else Backend()
        model.step_down(slower, f"{model.backend} failed its check ({problem})")
