"""SB3's `learn`, taken apart so that the trainer can own the loop."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import stable_baselines3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..sb3.lazy import LazyLocals
from ..sb3.startup_check import TESTED
from ..state.users_code import home_of, is_known

log = logging.getLogger(__name__)

OFF_POLICY_LOG_INTERVAL = 4  # in episodes, as SB3 has it
# These of sb3-contrib's only pass their arguments on to SB3's `learn`, or repeat its loop.
_STOCK_HOMES = (
    *("stable_baselines3.", "berth."),
    *("sb3_contrib.crossq.", "sb3_contrib.qrdqn.", "sb3_contrib.tqc."),
    *("sb3_contrib.ppo_mask.", "sb3_contrib.ppo_recurrent."),
)


def has_stock_learn(model: BaseAlgorithm) -> bool:
    """Say whether the model's `learn` is the one that `LearnSteps` is tested to match."""
    return (
        isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm)
        and _has_tested_loop()
        and all(home.startswith(_STOCK_HOMES) for home in _learn_homes(model))
    )


def has_users_learn(model: BaseAlgorithm) -> bool:
    """Say whether the model has a `learn` that is not SB3's, sb3-contrib's or Berth's."""
    return not all(map(is_known, _learn_homes(model)))


def _learn_homes(model: BaseAlgorithm) -> list[str]:
    methods = [vars(owner).get("learn") for owner in (model, *type(model).__mro__)]
    return [home_of(method) for method in methods if method]


@functools.cache
def _has_tested_loop() -> bool:
    version, tested = stable_baselines3.__version__, TESTED[stable_baselines3]
    if not version.startswith(tested):
        log.warning(
            "Berth needs stable-baselines3 %s*, and this is %s. So SB3's own loop runs, and a "
            "simulator's steps are copied to the host. Install 'stable-baselines3==%s*'.",
            tested,
            version,
            tested,
        )
    return bool(version.startswith(tested))


class LearnSteps:
    """The steps of one `learn`: set up, then collect and update in turn, then end."""

    def __init__(
        self,
        model: BaseAlgorithm,
        total: int,
        hooks: "FunctionCallback",
        callbacks: list[BaseCallback],
        *,
        logs_episodes: bool = True,
    ) -> None:
        """Unless it `logs_episodes`, the caller writes an off-policy algorithm's logs."""
        self._log_interval = OFF_POLICY_LOG_INTERVAL if logs_episodes else None
        self._model: Any = model
        self._on_policy = isinstance(model, OnPolicyAlgorithm)
        given = [hooks, *callbacks] if callbacks else hooks
        self._total, self._callback = model._setup_learn(total, given)
        self._collected = 0  # steps in the last off-policy rollout

    def start_callbacks(self) -> None:
        """Tell the callbacks that training starts, with the locals that SB3's `learn` has."""
        stock = OnPolicyAlgorithm if self._on_policy else OffPolicyAlgorithm
        names = {
            "self": self._model,
            "total_timesteps": self._total,
            "callback": self._callback,
            "log_interval": None if self._on_policy else OFF_POLICY_LOG_INTERVAL,
            "tb_log_name": type(self._model).__name__,
            "reset_num_timesteps": True,
            "progress_bar": False,
            **({"iteration": 0} if self._on_policy else {}),
        }
        self._callback.on_training_start(LazyLocals(names), vars(sys.modules[stock.__module__]))

    def remain(self) -> bool:
        """Say whether the total has yet to be reached."""
        return bool(self._model.num_timesteps < self._total)

    def collect(self) -> bool:
        """Collect one rollout. Returns False if a callback has ended training."""
        model, callback = self._model, self._callback
        if self._on_policy:
            going_on = model.collect_rollouts(
                model.env, callback, model.rollout_buffer, n_rollout_steps=model.n_steps
            )
            return bool(going_on)
        rollout = model.collect_rollouts(
            model.env,
            train_freq=model.train_freq,
            action_noise=model.action_noise,
            callback=callback,
            learning_starts=model.learning_starts,
            replay_buffer=model.replay_buffer,
            log_interval=self._log_interval,
        )
        self._collected = rollout.episode_timesteps
        return bool(rollout.continue_training)

    def update(self) -> None:
        """Update the networks from what has been collected."""
        model = self._model
        if self._on_policy:
            model._update_current_progress_remaining(model.num_timesteps, self._total)
        # The last rollout runs past the total. A schedule that a callback sets must not see that.
        model._current_progress_remaining = max(model._current_progress_remaining, 0.0)
        if self._on_policy:
            model.train()
        elif model.num_timesteps > model.learning_starts:
            count = model.gradient_steps if model.gradient_steps >= 0 else self._collected
            if count > 0:
                model.train(batch_size=model.batch_size, gradient_steps=count)

    def end_callbacks(self) -> None:
        """Tell the callbacks that training has ended."""
        self._callback.on_training_end()


class FunctionCallback(BaseCallback):
    """An SB3 callback that calls plain functions, each named after its event."""

    reads_locals = False  # which spares the fast engine from gathering them at each step

    def __init__(
        self, step: Callable[[], None] = lambda: None, **others: Callable[[], None]
    ) -> None:
        super().__init__()
        self._step = step
        vars(self).update({f"_on_{event}": hook for event, hook in others.items()})

    def _on_step(self) -> bool:
        self._step()
        return True
