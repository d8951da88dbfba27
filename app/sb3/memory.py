"""Stand in for a recurrent policy's `_process_sequence`, which branches on its data.

Wherever an episode starts in a batch, that method steps the LSTM in a Python loop. But a buffer
cuts its sequences at those starts, so it is enough to clear the first state and run them whole.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor, nn

from ..devices.learner_setup import ACTIVATIONS
from ..jit.guards import Guards, same_value
from ..jit.patches import Name, first_patch, names_behind
from ..learn.lstm import Rnn, States, one_step, skipping_padding
from ..state.users_code import find_users_code, own_methods
from ..trees import Array
from .support import GLOBAL_MODULE_HOOKS, has_hooks

_METHOD = "_process_sequence"
_LAYERS = ("lstm_actor", "lstm_critic")
# Modules in which no row of a batch has an effect on another.
_BY_ROW = (
    *(MlpExtractor, nn.Sequential, nn.Linear),
    *(getattr(nn, name) for name in ACTIVATIONS.split()),
)
# From this many units, products matter more than calls, and skipping the padding pays.
_WIDE = 128


class Batch(NamedTuple):
    """A minibatch in which episodes start only at the first step of a sequence."""

    episode_starts: Tensor
    version: int  # theirs, which counts edits in place
    lengths: Array | None  # of the sequences, if their padding may be skipped

    def has(self, starts: Tensor) -> bool:
        """Say whether these are its episode starts, as they were drawn."""
        return starts is self.episode_starts and starts._version == self.version


class Memory:
    """Runs one policy's LSTMs, for as long as they and that method are stock."""

    def __init__(self, policy: Any, *, may_stand_in: bool = True) -> None:
        self._policy = policy
        self._names: list[Name] = names_behind(policy, [_METHOD])
        for module in (module for layer in self._layers() for module in layer.modules()):
            names = names_behind(module, ["forward"])
            self._names += [name for name in names if name.owner != "Module"]  # which has none
        is_stock = not first_patch(self._names) and all(self._which_are_plain())
        self._stands_in = may_stand_in and is_stock

    def guard(self, guards: Guards) -> None:
        """Add what it rests on."""
        for name in self._names:
            guards.watch(name.namespace, name.name, name.owner)
        guards.require(same_value(self._layers), "an LSTM was replaced")
        guards.require(same_value(self._which_are_plain), "an LSTM was changed")

    @contextlib.contextmanager
    def standing_in(self, batch: Batch | None = None) -> Iterator[None]:
        """Answer the policy's calls within the block: for single steps, and for `batch`."""
        attributes = vars(self._policy)
        if not self._stands_in or _METHOD in attributes:
            yield
            return

        def process(
            features: Tensor, lstm_states: States, episode_starts: Tensor, lstm: nn.LSTM
        ) -> tuple[Tensor, States | None]:
            return self._process(batch, features, lstm_states, episode_starts, lstm)

        attributes[_METHOD] = process
        try:
            yield
        finally:
            del attributes[_METHOD]

    def may_skip_padding(self) -> bool:
        """Say whether that pays, and nothing in the policy could tell. It takes a millisecond."""
        policy = self._policy
        if not self._stands_in or policy.device.type != "cpu" or own_methods(policy):
            return False
        if not all(type(each) is nn.LSTM and each.hidden_size >= _WIDE for each in self._layers()):
            return False
        heads = policy.mlp_extractor, policy.action_net, policy.value_net
        later = [module for head in heads for module in head.modules()]
        if not all(type(module) in _BY_ROW for module in later):
            return False
        return find_users_code([type(policy), policy.action_dist, *later]) is None

    def _layers(self) -> list[nn.Module]:
        layers = map(self._policy._modules.get, _LAYERS)
        return [layer for layer in layers if layer is not None]

    def _which_are_plain(self) -> list[bool]:
        return [*map(_is_plain, self._layers())]

    def _process(
        self, batch: Batch | None, features: Tensor, states: States, starts: Tensor, lstm: nn.LSTM
    ) -> tuple[Tensor, States | None]:
        """The last states of a batch are None where its padding is skipped."""
        count = states[0].shape[1]
        is_one_step = features.shape == (count, lstm.input_size) and starts.shape == (count,)
        is_batch = batch is not None and batch.has(starts)
        if is_batch and starts.is_cpu:  # an edit of their `.data` shows only so
            is_batch = not starts.numpy().reshape(count, -1)[:, 1:].any()
        # While torch exports a policy, it has proxies for the modules, which share their dicts.
        is_known = any(vars(lstm) is vars(layer) for layer in self._layers())
        if not (is_known and (is_one_step or is_batch)):
            stock = getattr(type(self._policy), _METHOD)
            return stock(features, states, starts, lstm)  # type: ignore[no-any-return]
        kept = 1 - starts.reshape(count, -1)[:, :1]
        states = kept * states[0], kept * states[1]
        if is_one_step:
            return one_step(lstm, features, states)
        if batch and batch.lengths is not None and count > 1:
            features = features.reshape(-1, lstm.input_size)
            are_fresh = kept.flatten().numpy() == 0
            return skipping_padding(lstm, features, states, batch.lengths, are_fresh), None
        outputs, states = lstm(features.reshape(count, -1, lstm.input_size).transpose(0, 1), states)
        return outputs.transpose(0, 1).flatten(0, 1), states


def _is_plain(layer: nn.Module) -> bool:
    """Say whether one call over a sequence does what a call for each step would."""
    if any(GLOBAL_MODULE_HOOKS) or has_hooks(layer):
        return False
    if type(layer) is Rnn:
        return all(map(_is_plain, layer.children()))
    if type(layer) is not nn.LSTM and type(layer) is not nn.GRU:
        return False
    draws = layer.dropout and layer.num_layers > 1
    return not (draws or layer.bidirectional or layer.batch_first or layer.proj_size)
