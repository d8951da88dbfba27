"""Collect as sb3-contrib's RecurrentPPO does, carrying the policy's memory from step to step."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..jit.transfer import as_tensor
from ..learn.collect import Agent, Row, Step
from ..trees import Tree
from .collectors import RolloutCollector
from .recurrent_buffers import STATE_COLUMNS, as_states


class RecurrentCollector(RolloutCollector):
    """Fills a recurrent rollout buffer."""

    _engine: Any
    _done_local = "done_"
    _unscales = False  # it clips even squashed actions

    def _collect(self, agent: Agent, indices: Iterable[int]) -> bool:
        self._shows_locals = self._shows_tensors = True  # it costs little beside an LSTM
        self._choose_stepping(self._engine, shows_infos=True)
        self._states = copy.deepcopy(self._model._last_lstm_states)
        return super()._collect(agent, indices)

    def store(self, row: Row, step: Step) -> None:
        before = self._model._last_lstm_states
        if self._rollout is None:
            row["lstm_states"] = before
        else:
            parts = self._envs.fetch(torch.stack([*before.pi, *before.vf]))
            row.update(zip(STATE_COLUMNS, parts, strict=True))
        super().store(row, step)
        self._model._last_lstm_states = self._states

    def _act_by_program(self, observations: Tree, inputs: Row) -> Tree:
        parts = [*self._states.pi, *self._states.vf]
        acted = self._engine.act(observations, self._read_starts(), *parts, *inputs.values())
        layers, envs, units = parts[0].shape
        width = len(parts) * layers * units
        memory = as_tensor(acted[:, -width:]).reshape(envs, len(parts), layers, units)
        states = [part.transpose(0, 1).contiguous() for part in memory.unbind(1)]
        if self._model.policy.lstm_critic is None:  # then the critic's are the actor's very own
            states[2:] = states[:2]
        self._keep(as_states(states))
        return acted[:, :-width]

    def _act_in_python(self, observations: Tree, inputs: Row) -> Sequence[Tensor]:
        engine = self._engine
        with engine.memory.standing_in():
            acted = engine.act_in_python(observations, inputs, self._states, self._read_starts())
        self._keep(acted[3])
        return acted[:3]  # type: ignore[no-any-return]

    def _read_starts(self) -> Tensor:
        starts = self._locals["episode_starts"] = self._as_floats(self._envs.episode_starts)
        return starts

    def _keep(self, states: object) -> None:
        self._states = self._locals["lstm_states"] = states

    def _as_floats(self, flags: Tree) -> Tensor:
        return as_tensor(flags).to(self._model.device, torch.float32, copy=True)

    def _values(self, observations: Tree, ended: slice | None = None) -> Tensor:
        engine = self._engine
        hidden, cell = (part[:, ended or slice(None)].contiguous() for part in self._states.vf)
        if ended is None:
            starts = self._as_floats(self._envs.episode_starts)
        else:
            starts = hidden.new_zeros(hidden.shape[1])
            self._locals["terminal_lstm_state"] = hidden, cell
        if engine.is_flat:
            return as_tensor(engine.value(observations, starts, hidden, cell))
        return engine.value_in_python(self._envs.as_tensors(observations), starts, hidden, cell)  # type: ignore[no-any-return]
