"""Recurrent layers: quicker ways to run torch's LSTM, and others that can take its place.

The quicker ways are for one that runs in one direction, and has no projection and no dropout.
"""

import heapq

import numpy as np
import torch
from torch import Tensor, nn

from ..trees import Array

States = tuple[Tensor, Tensor]  # the hidden and the cell states, each (layers, sequences, units)
_SHUT = -1e9  # a gate's input at which it is exactly 0
RNN_KINDS: dict[str, type[nn.LSTM | nn.GRU]] = {"lstm": nn.LSTM, "gru": nn.GRU}


class Rnn(nn.Module):
    """An LSTM, a GRU or no memory at all, which is called as an LSTM is.

    Its states may be larger than it needs, and what it does not need of them is zero.
    """

    def __init__(
        self,
        input_size: int,
        num_layers: int,
        hidden_size: int,
        kind: str | None = None,
        layers: int = 0,
        units: int = 0,
    ) -> None:
        """`num_layers` and `hidden_size` are the states', and `layers` and `units` its own."""
        super().__init__()
        self.input_size = input_size
        self.num_layers = num_layers
        self.hidden_size = hidden_size
        self.core = RNN_KINDS[kind](input_size, units, layers) if kind else None

    def forward(self, features: Tensor, states: States) -> tuple[Tensor, States]:
        """Return the outputs for `features` (steps, sequences, inputs), and the last states."""
        core = self.core
        if core is None:
            return features, states
        hidden, cell = (s[: core.num_layers, :, : core.hidden_size].contiguous() for s in states)
        if features.shape[0] == 1:
            outputs, (hidden, cell) = one_step(core, features[0], (hidden, cell))
            outputs = outputs[None]
        elif isinstance(core, nn.GRU):
            outputs, hidden = core(features, hidden)
        else:
            outputs, (hidden, cell) = core(features, (hidden, cell))
        spare = 0, self.hidden_size - core.hidden_size, 0, 0, 0, self.num_layers - core.num_layers
        return outputs, (nn.functional.pad(hidden, spare), nn.functional.pad(cell, spare))


def one_step(
    rnn: nn.LSTM | nn.GRU | Rnn, features: Tensor, states: States
) -> tuple[Tensor, States]:
    """Return the outputs (sequences, units) for `features` (sequences, inputs), and the states.

    The module itself would call a library that arranges the weights anew at each step.
    """
    if isinstance(rnn, Rnn):
        outputs, states = rnn(features[None], states)
        return outputs[0], states
    hiddens = []
    cells = []
    for layer, weights in enumerate(rnn.all_weights):
        hidden = states[0][layer]
        cell = states[1][layer]
        if isinstance(rnn, nn.GRU):
            features = torch.gru_cell(features, hidden, *weights)
        else:
            features, cell = torch.lstm_cell(features, (hidden, cell), *weights)
        hiddens.append(features)
        cells.append(cell)
    return features, (torch.stack(hiddens), torch.stack(cells))


def skipping_padding(
    lstm: nn.LSTM, features: Tensor, states: States, lengths: Array, are_fresh: Array
) -> Tensor:
    """Return the outputs for padded `features` (sequences * longest, inputs), zero in the padding.

    Padding is about half of a minibatch. So those sequences that `are_fresh`, with states of zero,
    are put behind others in fewer lanes. Before each comes a step with one more input, which shuts
    the input and forget gates, and so leaves both states at zero and passes no gradient back.
    """
    longest = int(lengths.max())
    lanes, offsets = _lay_out(lengths, are_fresh)
    count = int(lanes.max()) + 1
    sequences, steps = np.nonzero(np.arange(longest) < lengths[:, None])
    rows = torch.from_numpy(sequences * longest + steps)
    places = torch.from_numpy((offsets[sequences] + steps) * count + lanes[sequences])
    follows = offsets > 0
    clears = np.zeros((longest, count, 1), np.float32)
    clears[offsets[follows] - 1, lanes[follows]] = 1
    leaders = torch.from_numpy(np.flatnonzero(~follows)[np.argsort(lanes[~follows])])
    shutting = features.new_zeros(4 * lstm.hidden_size, 1)
    shutting[: 2 * lstm.hidden_size] = _SHUT

    laid = features.new_zeros(longest * count, lstm.input_size)
    laid = laid.index_copy(0, places, features.index_select(0, rows)).view(longest, count, -1)
    for layer, (of_inputs, *others) in enumerate(lstm.all_weights):
        inputs = torch.cat([laid, torch.from_numpy(clears)], 2)
        first = [state[layer : layer + 1].index_select(1, leaders) for state in states]
        weights = [torch.cat([of_inputs, shutting], 1), *others]
        laid, *_ = torch.lstm(inputs, first, weights, lstm.bias, 1, 0.0, True, False, False)
    outputs = laid.flatten(0, 1).index_select(0, places)
    return outputs.new_zeros(len(features), lstm.hidden_size).index_copy(0, rows, outputs)


def _lay_out(lengths: Array, are_fresh: Array) -> tuple[Array, Array]:
    """Return each sequence's lane, and its first step there. No lane exceeds the longest one."""
    longest = lengths.max()
    lanes = np.zeros_like(lengths)
    offsets = np.zeros_like(lengths)
    filled: list[tuple[int, int]] = []  # a heap of the lanes' lengths and numbers
    for index in np.lexsort((-lengths, are_fresh)):
        lane = len(filled)
        if filled and are_fresh[index] and filled[0][0] + lengths[index] < longest:
            length, lane = heapq.heappop(filled)
            offsets[index] = length + 1
        lanes[index] = lane
        heapq.heappush(filled, (offsets[index] + lengths[index], lane))
    return lanes, offsets
