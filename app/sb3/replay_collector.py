"""Collect as SB3's off-policy `collect_rollouts` does, from envs on the host or on a device."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from ..jit.transfer import to_host
from ..learn.collect import Row, Step
from ..trees import Tree
from .buffers import replay_of
from .collectors import Collector
from .device_envs import DeviceEnvs
from .host_envs import HostEnvs

if TYPE_CHECKING:
    from .off_policy import OffPolicyEngine


class ReplayCollector(Collector):
    """Fills the replay buffer of DQN, SAC, TD3 or DDPG."""

    def __init__(
        self, engine: "OffPolicyEngine", env: VecEnv, callback: BaseCallback, names: Row
    ) -> None:
        super().__init__(engine, env, callback, names)
        self._engine = engine
        self._buffer = names["replay_buffer"]
        self._noise = names["action_noise"]
        self._steps = 0
        self._episodes = 0
        # On the host the model's own method stores, if any code of the user's may replace that.
        is_alone = not engine.reach.anywhere and not engine.support.why_not_own_steps
        is_plain = is_alone and engine.samples_rows_of(self._buffer)
        self._stores = self._envs.is_on_device or is_plain

    def run(self) -> RolloutReturn:
        """Collect for `train_freq`."""
        n_envs = self._env.num_envs
        train_freq = self._locals["train_freq"]
        self._engine.set_mode(training=False)
        assert train_freq.frequency > 0, "Should at least collect one step or episode."
        is_in_steps = train_freq.unit == TrainFrequencyUnit.STEP
        assert n_envs == 1 or is_in_steps, "You must use only one env when doing episodic training."
        if self._model.use_sde:
            self._model.actor.reset_noise(n_envs)
        self._callback.on_rollout_start()
        self._locals["continue_training"] = True
        goes_on = self._collect(self, self._indices())
        if self._steps and (self._envs.is_on_device or not self._shows_locals):
            self._offer_locals()
        if goes_on:
            self._callback.on_rollout_end()
        return RolloutReturn(self._steps * n_envs * self._engine.n_ranks, self._episodes, goes_on)

    def act(self, observations: Tree, index: int) -> tuple[Row, Tree]:
        model = self._model
        envs = self._envs
        learning_starts = self._locals["learning_starts"]
        if model.use_sde:
            self._reset_noise(model.actor, index)
        if isinstance(envs, HostEnvs):
            actions, scaled = self._act_on_host(envs, observations, learning_starts)
        elif self._stores:
            actions, scaled = self._engine.explore_on_device(envs, learning_starts)
        else:
            sampled = model._sample_action(learning_starts, self._noise, self._env.num_envs)
            actions, scaled = envs.upload(sampled)
        self._actions = {"actions": actions, "buffer_actions": scaled}
        return self._actions, actions

    def review(self, row: Row, step: Step) -> Step | None:
        self._steps += 1
        self._locals["num_collected_steps"] = self._steps
        self._locals["num_collected_episodes"] = self._episodes
        return self._call_back(step)

    def store(self, row: Row, step: Step) -> None:
        model = self._model
        envs = self._envs
        actions = row["buffer_actions"]
        if isinstance(envs, DeviceEnvs) and not (self._stores and self._engine.is_still_stock()):
            self._stores = False  # and after this rollout the data leaves the device
            step = envs.on_host(step)
            actions = to_host(actions)
        if not self._stores:
            results = step.observations, step.rewards, step.dones, step.info
            model._store_transition(self._buffer, actions, *results)
        elif isinstance(envs, DeviceEnvs):
            self._add(*envs.before_normalising(step), actions)
            envs.advance(step)
        else:
            self._add(envs.observations, step, actions)
            model._last_original_obs = envs.observations
            model._last_obs = step.observations
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        if self._engine.n_ranks == 1:
            model._on_step()
        else:
            self._engine.end_step_of_rank()
        if not envs.is_on_device:  # there they are counted when they are read
            self._end_episodes(step)

    def _act_on_host(
        self, envs: HostEnvs, observations: Tree, learning_starts: int
    ) -> tuple[Tree, Tree]:
        """Return the actions and those to store, and choose how the envs are to take them."""
        model = self._model
        engine = self._engine
        is_warm = model.num_timesteps >= learning_starts
        explores = is_warm and engine.can_explore(observations, self._noise)
        if explores:
            sampled = engine.explore(observations, self._noise)
        else:
            sampled = model._sample_action(learning_starts, self._noise, self._env.num_envs)
        if explores or self._stores:
            self._choose_stepping(engine, shows_infos=self._shows_locals or not self._stores)
        else:  # no guard has said that the envs' `step` is still SB3's
            envs.is_quick = False
        return sampled

    def _indices(self) -> Iterator[int]:
        goes_on = off_policy_algorithm.should_collect_more_steps  # type: ignore[attr-defined]
        while goes_on(self._locals["train_freq"], self._steps, self._episodes):
            yield self._steps

    def _add(self, observations: Tree, step: Step, actions: Tree) -> None:
        timed = self._buffer.handle_timeout_termination
        replay_of(self._buffer).add_transition(observations, actions, step, timed=timed)

    def _end_episodes(self, step: Step) -> None:
        model = self._model
        log_interval = self._locals["log_interval"]
        has_ends = step.timeouts is not None
        for index, done in enumerate(step.dones) if has_ends else ():
            if not done:
                continue
            self._episodes += 1
            model._episode_num += 1
            if self._noise is not None:
                self._noise.reset(**({"indices": [index]} if len(step.dones) > 1 else {}))
            if log_interval is not None and model._episode_num % log_interval == 0:
                model.dump_logs()
        if self._shows_locals:
            self._keep_loop_locals(step)
