"""Build a run's model, evaluator, trackers and checkpointer, and hand them to its `Trainer`."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ..config.algorithms import Custom
from ..config.schema import Config
from ..devices.device_plan import EngineChange
from ..devices.learner_setup import LearnerSetup
from ..devices.planner import settle
from ..devices.verification import PlacementMonitor
from ..envs.batch_group import SPENDS_RESET_STEPS
from ..envs.interface import Interface, TrainingInterface
from ..envs.vecenv import is_simulator, settled, share_of, vec_env_over
from ..envs.wrapped import WrappedEnvs
from ..errors import RequestError
from ..jit.program import Backend
from ..metric_names import EVAL_METRICS
from ..ranks.joining import choose_collectives, joined
from ..sb3.algorithm import engine_of
from ..sb3.audit import audit, enforce
from ..sb3.backends import why_not_on_tape
from ..sb3.build import build_callbacks, build_model, set_up_torch
from ..sb3.compatibility import choose_policy
from ..sb3.custom import described
from ..sb3.observation_groups import restrict_observations
from ..sb3.startup_check import fall_back_until_right
from ..sb3.threads import useful_threads
from ..sb3.warm_start import WarmStart
from ..snapshots.warm_start import copy_warm_start
from ..stored.checkpoints import State
from ..stored.sb3_file import WARM_START_COPY
from ..tracking.local import MetricsFile
from ..tracking.tracker import Listener
from ..tracking.wandb import needing_wandb
from .checkpointer import Checkpointer, Stateful
from .context import RunContext
from .evaluators import Evaluator, LocalEvaluator, RemoteEvaluator
from .exactness import BuildThreads, EngineState, seed_rank
from .health import check_buffer_fits, check_built_buffers_fit
from .logger import tracking
from .new_values import all_callbacks
from .periodic_evaluation import PeriodicEvaluation
from .rank_checkpointer import RankCheckpointer
from .rank_trainer import RankTrainer, leave_scores_to_rank_0
from .reached_envs import ElsewhereEnvs
from .reset_steps import ReplaceResetSteps
from .simulation import SharedEvaluator, Simulation, suggesting_sharing
from .trainer import Trainer

log = logging.getLogger(__name__)


@contextlib.contextmanager
def assemble_trainer(run: RunContext) -> Iterator[Trainer]:
    """Yield the run's trainer, and close what was opened for it afterwards."""
    with contextlib.ExitStack() as stack:
        if team := run.team:
            ranks = stack.enter_context(joined(team.meeting, run.plan, team.peers, team.on_stuck))
            run = replace(run, ranks=ranks)
        yield stack.enter_context(_assembled(run))


@contextlib.contextmanager
def _assembled(run: RunContext) -> Iterator[Trainer]:
    run = replace(run, config=described(run.config))
    plan, folder, ranks = run.plan, run.folder, run.ranks
    bare = share_of(vec_env_over(run.pool, run.config), run.config, plan.rank)
    run = replace(run, config=settled(run.config, bare))
    files = run.earlier_files()
    with files.kept():
        wrapped = WrappedEnvs(bare, run.config)
    wrapped.read()  # what the wrappers hold now, they have not learnt
    start = _read_warm_start(run)
    config = start.adopted(run.config) if start else run.config
    envs, frames = _training_envs(wrapped, config, start, run.checkpoint)
    policy = choose_policy(config, envs.observation_space)
    check_buffer_fits(config, envs, plan.allocation)
    if run.team and ranks:  # before this process opens its context: a card may allow only one
        on_gpu = bool(settle(config, plan, policy).on_gpu)
        chosen = choose_collectives(
            ranks, run.team.meeting, plan, config.device.collectives, on_gpu
        )
        plan = replace(plan, choices={**plan.choices, "collectives": chosen})
    setup, device = _set_up_learner(config, run, policy)
    setup = replace(setup, n_envs=envs.num_envs)
    simulates = is_simulator(bare, config)
    log.info("%s\n", plan.table(setup))
    for warning in plan.warnings:
        log.warning("%s", warning)

    with contextlib.ExitStack() as stack:
        evaluator: Evaluator | None = None
        if plan.evaluator is not None:
            evaluator = RemoteEvaluator(config, plan, setup)
            stack.callback(evaluator.close)
            evaluator.wait_until_ready()
        elif plan.eval_envs and config.eval.shared:
            evaluator = SharedEvaluator(config, run.pool)
        elif plan.eval_envs:
            with suggesting_sharing(simulates):
                evaluator = LocalEvaluator(config, run.eval_pool())

        engine = setup.engine
        backend = Backend(engine.backend, engine.graphs) if engine.backend else None
        build_threads = BuildThreads(setup, run)
        torch.set_num_threads(build_threads.count)
        model = build_model(config, envs, policy, device, backend, ranks)
        setup = _within_tapes_size(setup, model, config)
        setup = _with_threads(setup, model, plan.allocation.cores)
        sources = [run.pool.observe, *([evaluator.observe] if evaluator else [])]
        placement = PlacementMonitor(plan, setup, run.inventory.gpus, sources, folder)
        placement.apart = run.team.peers.pids if run.team else ()
        if start and not run.checkpoint:
            start.load_into(model)
            restrict_observations(model.policy, config.policy, fresh=False)
        # Berth's own classes have given the audit's warnings already.
        enforce([found for found in audit(model) if found.misplaced or not engine_of(model)])
        interface = TrainingInterface(wrapped, model, config, frames)
        if isinstance(config.algo, Custom):
            check_built_buffers_fit(model, plan.allocation)
        if evaluator:  # now, and not at the first evaluation
            evaluator.check(interface.now(ask_envs=False))
        _check_engine(model, backend, placement)
        placement.check()
        seed_rank(model, config.seed, plan.rank.number)

        leads = plan.rank.number == 0
        metrics = MetricsFile(folder, resuming=run.checkpoint is not None) if leads else None
        tracker = stack.enter_context(tracking(model, run, metrics, placement.as_json()))
        # W&B's own callback looks for an open run.
        with needing_wandb(config.tracker), files.kept():
            callbacks = build_callbacks(config)
        if not leads:
            leave_scores_to_rank_0(callbacks)
        native = config.vecenv.name == "native" and not config.algo.population_based
        if native and bare.get_attr(SPENDS_RESET_STEPS, 0)[0]:
            callbacks.insert(0, ReplaceResetSteps.of(model))
        has_budget = simulates and str(config.written["eval"]["every"]).lower() == "auto"
        budgeted = config.vecenv.n_envs * has_budget
        evaluation = PeriodicEvaluation(
            config.eval, folder, tracker, evaluator, interface, budgeted
        )
        if config.eval.every and not leads:
            evaluation.envs = ElsewhereEnvs()
        if config.eval.metric not in EVAL_METRICS:
            tracker.add(Listener(evaluation.note))
        for callback in all_callbacks(callbacks):
            vars(callback).setdefault("evaluation_env", evaluation.envs)
        others: list[Stateful] = [evaluation, *filter(None, [metrics])]
        others += [build_threads, EngineState(run, model)]
        saved = run, setup, model, interface, callbacks, evaluation.envs, others
        first = run, model, callbacks, tracker, evaluation
        last = placement, Simulation(config, model, run.pool)
        if ranks:
            yield RankTrainer(*first, RankCheckpointer(*saved), *last)
        else:
            yield Trainer(*first, Checkpointer(*saved), *last)


def _read_warm_start(run: RunContext) -> WarmStart | None:
    if run.config.init_from is None:
        return None
    copy = run.folder.path / WARM_START_COPY
    if not copy.exists():
        copy_warm_start(run.config, run.folder.path)
    return WarmStart.read(copy, run.config)


def _training_envs(
    wrapped: WrappedEnvs, config: Config, start: WarmStart | None, checkpoint: State | None
) -> tuple[VecEnv, int]:
    """Return the envs as the model is to see them, and how many frames they stack."""
    if start and not checkpoint:
        return start.interface.fitted(wrapped, config, training=True), start.interface.frames
    interface = Interface.asked_by(config)
    if start and checkpoint and "interface" in checkpoint:  # which it took over from that model
        interface = Interface.from_stored(checkpoint["interface"])
    return interface.around(wrapped.envs, config, training=True), interface.frames


def _set_up_learner(config: Config, run: RunContext, policy: str) -> tuple[LearnerSetup, str]:
    """Only a single run with `device=auto` may fall back to the CPU, and it says so."""
    setup = settle(config, run.plan, policy)
    try:
        return setup, set_up_torch(run.plan.learner, setup)
    except RequestError as error:
        is_auto = (config.device.learner or config.device.spec) == "auto"
        if not is_auto or run.plan.allocation.in_sweep or run.ranks:
            raise
        log.warning("%s", error)
    setup = settle(config, run.plan, policy, gpu_computes=False)
    return setup, set_up_torch(run.plan.learner, setup)


def _within_tapes_size(setup: LearnerSetup, model: BaseAlgorithm, config: Config) -> LearnerSetup:
    """Only the model can tell how large its observations and the user's layers are."""
    engine = engine_of(model)
    is_chosen = setup.engine.backend == "native" and config.engine.backend == "auto"
    if not (is_chosen and engine and engine.backend == Backend("native")):
        return setup
    reason = why_not_on_tape(engine)
    if reason is None:
        return setup
    engine.start(Backend())
    log.info("The back end is eager after all, since %s.", reason)
    choice = replace(setup.engine, backend="eager", backend_why=f"auto: {reason}")
    return replace(setup, engine=choice)


def _with_threads(setup: LearnerSetup, model: BaseAlgorithm, cores: int) -> LearnerSetup:
    """Give torch the learner's threads. Where the config could not tell, the model does."""
    threads = setup.threads
    if threads is None:
        threads = useful_threads(model, cores)
        log.info("The learner takes %s thread(s), for the size of its layers and batches.", threads)
    torch.set_num_threads(threads)
    return replace(setup, threads=threads)


def _check_engine(
    model: BaseAlgorithm, backend: Backend | None, placement: PlacementMonitor
) -> None:
    """Fall back until the engine agrees with SB3 on this device, and record every such change."""
    if engine := engine_of(model):
        for change in engine.changes:
            placement.note(change)
        engine.on_change = placement.note
        fall_back_until_right(engine)
    elif backend:
        cause = f"{type(model).__name__} is not built on the chosen algorithm's class"
        placement.note(change := EngineChange(0, cause, "sb3"))
        log.warning("%s", change)
