"""Collect as SB3's `collect_rollouts` methods do, from envs on the host or on a device.

Each collector serves one rollout, as the `Agent` of `collect`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ..jit.transfer import as_tensor, to_host
from ..learn.collect import Agent, Row, Step, collect
from ..learn.storage import Rollout, bootstrapped
from ..trees import Tree, tree_map
from .buffers import rollout_of
from .data_readers import TENSORS
from .device_envs import DeviceEnvs
from .engine import Engine
from .host_envs import HostEnvs

if TYPE_CHECKING:
    from .on_policy import OnPolicyEngine

_CHOICES = (spaces.Discrete, spaces.MultiDiscrete)


class Collector:
    """What the on-policy and the off-policy collectors share."""

    _done_local = "done"  # SB3's name for it, in its loop over the envs

    def __init__(self, engine: Engine, env: VecEnv, callback: BaseCallback, names: Row) -> None:
        """`names` are the other arguments of SB3's method, which callbacks find in `locals`."""
        self._model = engine.model
        self._env = env
        self._envs = engine.device_envs or HostEnvs(engine.model, env)
        self._callback = callback
        self._locals = {"self": engine.model, "env": env, "callback": callback, **names}
        self._actions: Row = {}  # the latest, by their names in `locals`
        # Whether the callback gets its locals at each step. On a device they cost nothing unread.
        is_passive = (
            callback is engine.reach.passive_callback and not engine.support.why_not_own_steps
        )
        is_read = engine.reach.reads is not None or (engine.reach.anywhere and not is_passive)
        self._shows_locals = self._envs.is_on_device or is_read

    def _collect(self, agent: Agent, indices: Iterable[int]) -> bool:
        try:
            return collect(self._envs, agent, indices)
        except ValueError:  # torch has met a NaN, and a simulator may be to blame
            if isinstance(self._envs, DeviceEnvs):
                self._envs.synchronise()
            raise

    def _choose_stepping(self, engine: Engine, *, shows_infos: bool) -> None:
        if isinstance(self._envs, HostEnvs):
            self._envs.is_quick = bool(engine.backend) and self._env is engine.support.quick_env
            self._envs.shows_infos = shows_infos

    def _call_back(self, step: Step) -> Step | None:
        envs = self._envs
        self._step = step
        if self._shows_locals or not isinstance(envs, HostEnvs):
            return envs.call(self._callback, self._locals, self._actions, step)
        return envs.call_passive(self._callback, step)

    def _offer_locals(self) -> None:
        self._envs.offer(self._callback, self._locals, self._actions, self._step)

    def _keep_loop_locals(self, step: Step) -> None:
        """Set what SB3's loop over the envs leaves in its locals."""
        self._locals["idx"] = len(step.dones) - 1
        self._locals[self._done_local] = step.dones[-1]

    def _reset_noise(self, owner: Any, index: int) -> None:
        if self._model.sde_sample_freq > 0 and index % self._model.sde_sample_freq == 0:
            owner.reset_noise(self._env.num_envs)


class RolloutCollector(Collector):
    """Fills the rollout buffer of PPO or A2C."""

    _unscales = True  # whether a policy's squashed actions are scaled to their bounds

    def __init__(
        self,
        engine: "OnPolicyEngine",
        env: VecEnv,
        callback: BaseCallback,
        buffer: RolloutBuffer,
        read_inputs: Callable[[], Row] | None = None,
        names: Row | None = None,
    ) -> None:
        """`read_inputs` gives for each action the policy's further inputs, which are stored too."""
        super().__init__(engine, env, callback, {"rollout_buffer": buffer, **(names or {})})
        self._engine = engine
        self._buffer = buffer
        self._read_inputs = read_inputs
        space = self._model.action_space
        self._has_choices = isinstance(space, _CHOICES)
        self._has_one_choice = isinstance(space, spaces.Discrete)
        self._shape = (env.num_envs, *(space.shape or ()))
        self._rollout: Rollout | None = None  # None if the buffer's own methods must be called
        self._builds = -1  # the engine's, when that was settled
        reads = engine.reach.reads
        self._shows_tensors = reads is None or self._envs.is_on_device or bool(reads & TENSORS)

    def run(self, n_steps: int) -> bool:
        """Return False if a callback stops training."""
        model = self._model
        self._locals["n_rollout_steps"] = n_steps
        self._engine.set_mode(training=False)
        self._buffer.reset()
        if model.use_sde:
            model.policy.reset_noise(self._shape[0])
        self._callback.on_rollout_start()
        if isinstance(self._envs, HostEnvs):
            self._envs.check_observations(self._envs.observations)
        self._follow_changes()
        if not self._collect(self, range(n_steps)):
            if not self._shows_locals:
                self._offer_locals()
            return False
        last_values = self._estimate_advantages()
        if self._engine.shows_last_values:
            self._locals |= {"values": last_values, "n_steps": n_steps}
            if self._has_one_choice:
                self._actions["actions"] = self._actions["actions"].reshape(-1, 1)
        self._offer_locals()
        self._engine.synchronise()
        self._callback.on_rollout_end()
        return True

    def act(self, observations: Tree, index: int) -> tuple[Row, Tree]:
        envs = self._envs
        engine = self._engine
        if self._model.use_sde:
            self._reset_noise(self._model.policy, index)
        row: Row = {}
        if self._read_inputs:
            row = self._read_inputs()
            self._follow_changes()
        inputs = row.copy()
        self._locals["n_steps"] = index
        if self._shows_locals and self._shows_tensors:
            self._act_in_view(observations, row)
        else:
            acted = engine.act(observations, *row.values())
            if type(acted) is not np.ndarray:
                acted = self._fetch_checked(acted)
            if engine.reach.in_steps:
                engine.jit.show_side_effects()
            row["actions"] = self._as_actions(acted)
            row["values"] = acted[:, 0]
            row["log_probs"] = acted[:, 1]
        actions = row["actions"]
        clipped = envs.within_bounds(actions, unscales=self._unscales)
        self._actions = {"actions": actions, "clipped_actions": clipped, **inputs}
        return row, clipped

    def review(self, row: Row, step: Step) -> Step | None:
        reviewed = self._call_back(step)
        if reviewed is None or not (self._shows_locals or self._engine.reach.in_steps):
            return reviewed
        row.update({name: self._actions[name] for name in row.keys() & self._actions.keys()})
        # Where inputs are read, a check follows that, and only a value could come before it.
        is_last = self._buffer.pos + 1 == self._buffer.buffer_size
        if self._shows_locals or not self._read_inputs or step.timeouts is not None or is_last:
            self._follow_changes()
        return reviewed

    def store(self, row: Row, step: Step) -> None:
        envs = self._envs
        rewards = step.rewards
        if step.timeouts is not None:
            rewards = bootstrapped(step, row["values"], self._final_value, self._model.gamma)
        if self._rollout is None:
            self._add_to_own_buffer(row, rewards)
        else:
            if self._shows_locals and self._shows_tensors:
                row["values"] = envs.fetch(row["values"])
                row["log_probs"] = envs.fetch(row["log_probs"])
            row["observations"] = envs.observations
            row["rewards"] = rewards
            row["episode_starts"] = envs.episode_starts
            self._rollout.add(row)
        envs.advance(step)
        if self._shows_locals and not envs.is_on_device:
            self._keep_loop_locals(step)

    def _follow_changes(self) -> None:
        """Code of the user's may have run."""
        engine = self._engine
        if engine.reach.anywhere:
            engine.check(updating=False)
        if engine.builds == self._builds and not self._envs.is_on_device:
            return
        self._builds = engine.builds
        # The user's own networks get the very arrays that SB3's would, and so do their buffers.
        if not engine.is_flat:
            self._shows_locals = self._shows_tensors = True
        self._choose_stepping(engine, shows_infos=self._shows_locals)
        if not engine.stores_in(self._buffer):
            self._rollout = None
        else:
            self._rollout = rollout_of(self._buffer)

    def _act_in_view(self, observations: Tree, row: Row) -> None:
        """Act, and leave in the locals the tensors that SB3 has there."""
        engine = self._engine
        tensors = self._envs.as_tensors(observations)
        if engine.is_flat:
            acted = self._act_by_program(observations if engine.is_on_cpu else tensors, row)
            if engine.reach.anywhere:
                engine.jit.show_side_effects()
            actions = self._as_actions(self._fetch_checked(acted))
            values = as_tensor(acted[:, :1])
            log_probs = as_tensor(acted[:, 1])
        else:
            actions, values, log_probs = self._act_in_python(tensors, row)
            actions = self._fetch_checked(actions)
        row["actions"] = actions
        row["values"] = self._locals["values"] = values
        row["log_probs"] = self._locals["log_probs"] = log_probs
        self._locals["obs_tensor"] = tensors

    def _act_by_program(self, observations: Tree, inputs: Row) -> Tree:
        return self._engine.act(observations, *inputs.values())

    def _act_in_python(self, observations: Tree, inputs: Row) -> Sequence[Tensor]:
        return self._engine.act_in_python(observations, inputs)

    def _fetch_checked(self, acted: Tree) -> Tree:
        """A GPU's program cannot raise for a NaN, so that is looked for once it is on the host."""
        fetched = self._envs.fetch(acted)
        if not self._engine.is_on_cpu and type(fetched) is np.ndarray and np.isnan(fetched).any():
            self._engine.validate()
        return fetched

    def _as_actions(self, acted: Tree) -> Tree:
        if self._has_one_choice and type(acted) is np.ndarray:
            return acted[:, 2].astype(np.int64)
        actions = acted[:, 2:]
        if type(actions) is np.ndarray:
            actions = actions.astype(np.int64 if self._has_choices else np.float32)
        elif self._has_choices:
            actions = actions.long()
        return actions.reshape(self._shape)

    def _values(self, observations: Tree, ended: slice | None = None) -> Tensor:
        """`ended` are the envs whose final observations these are, if they are not the latest."""
        if self._engine.is_flat:
            return as_tensor(self._engine.value(observations))
        with torch.no_grad():
            values: Tensor = self._model.policy.predict_values(self._envs.as_tensors(observations))
        return values

    def _final_value(self, final: Tree, ended: slice) -> Tree:
        """Return the values of a device's batch of final observations, or the value of one."""
        if self._envs.is_on_device:
            return self._values(final, ended)
        if isinstance(final, np.ndarray) and final.shape == self._model.observation_space.shape:
            batch = np.array([final])
        else:  # SB3 knows the other forms that it may have
            batch = tree_map(to_host, self._model.policy.obs_to_tensor(final)[0])
        values = self._values(batch, ended)
        if self._shows_locals and self._shows_tensors:
            self._locals["terminal_obs"] = self._envs.as_tensors(batch)
            self._locals["terminal_value"] = values[0]
        return to_host(values)[0, 0]

    def _add_to_own_buffer(self, row: Row, rewards: Tree) -> None:
        envs = self._envs
        actions = row.pop("actions")
        if self._has_one_choice:
            actions = actions.reshape(-1, 1)
        arrays = envs.observations, actions, rewards, envs.episode_starts
        if envs.is_on_device:
            arrays = tree_map(to_host, arrays)
            row.update({name: to_host(row[name]) for name in row.keys() & self._actions.keys()})
        values = as_tensor(row.pop("values")).reshape(-1, 1)
        self._buffer.add(*arrays, values, as_tensor(row.pop("log_probs")), **row)
        self._follow_changes()

    def _estimate_advantages(self) -> Tensor:
        """Return the values of the last step's observations."""
        envs = self._envs
        buffer = self._buffer
        if self._engine.reach.anywhere:
            self._engine.jit.show_side_effects()
        values = self._values(envs.observations)
        if self._rollout is None:
            dones = to_host(envs.episode_starts)
            buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        else:
            last = envs.fetch(values)[:, 0], envs.episode_starts
            self._rollout.estimate_advantages(*last, buffer.gamma, buffer.gae_lambda)
        return values
