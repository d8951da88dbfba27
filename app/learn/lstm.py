"""Recurrent layers: quicker ways to run torch's LSTM, and others that can take its place.

The quicker ways are for one that runs in one direction, and has no projection and no dropout.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..jit.replay import numpy_on_one_thread
from ..trees import Array

States = tuple[Tensor, Tensor]  # the hidden and the cell states, each (layers, sequences, units)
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


def skipping_padding(lstm: nn.LSTM, features: Tensor, states: States, lengths: Array) -> Tensor:
    """Return the outputs for padded `features` (sequences * longest, inputs) on the CPU.

    No work is spent on the padding, whose outputs are zero. The `states` get no gradient.
    """
    by_length = np.argsort(-lengths, kind="stable")
    longest = lengths.max()
    steps, ranks = np.nonzero(np.arange(longest)[:, None] < lengths[by_length])
    rows = torch.from_numpy(by_length[ranks] * longest + steps)
    counts = np.bincount(steps).tolist()
    packed = features.index_select(0, rows)
    for layer, (of_input, of_hidden, *biases) in enumerate(lstm.all_weights):
        gates = nn.functional.linear(packed, of_input, biases[0] + biases[1] if biases else None)
        first = [state[layer].numpy()[by_length] for state in states]
        packed = _Recurrence.apply(gates, of_hidden, *first, counts)  # type: ignore[no-untyped-call]
    return packed.new_zeros(len(features), lstm.hidden_size).index_copy(0, rows, packed)


class _Recurrence(torch.autograd.Function):
    """One layer, on rows that are ordered by step. `counts` says how many sequences reach each.

    The sequences are ordered from the longest down, so a step's are the first of the step before.
    It loops in NumPy, whose calls cost a fifth of torch's.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, hidden: Array, cell: Array, counts: Sequence[int]
    ) -> Tensor:
        units = hidden.shape[1]
        # A sigmoid is tanh(x / 2) / 2 + 1 / 2, so one tanh serves all four gates.
        scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), units)
        shift = 1 - scale
        gates = inputs.detach().numpy() * scale
        matrix = weight.detach().T.clone(memory_format=torch.contiguous_format).numpy()
        matrix *= scale
        enter, keep, new, show = np.split(gates, 4, axis=1)
        hiddens, squashed, earlier_hiddens, earlier_cells = np.empty((4, *keep.shape), np.float32)
        start = 0
        with numpy_on_one_thread(), np.errstate(all="ignore"):
            for count in counts:
                now = slice(start, start + count)
                start += count
                earlier_hiddens[now] = hidden = hidden[:count]
                earlier_cells[now] = cell = cell[:count]
                active = gates[now]
                active += hidden.dot(matrix)
                np.tanh(active, active)
                active *= scale
                active += shift
                cell = keep[now] * cell + enter[now] * new[now]
                hidden = np.multiply(show[now], np.tanh(cell, squashed[now]), hiddens[now])
        ctx.save_for_backward(weight)
        ctx.kept = gates, squashed, earlier_hiddens, earlier_cells, counts
        return torch.from_numpy(hiddens)

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        gates, squashed, earlier_hiddens, earlier_cells, counts = ctx.kept
        matrix = ctx.saved_tensors[0].detach().numpy()
        enter, keep, new, show = np.split(gates, 4, axis=1)
        by_outputs = by_output.numpy()
        by_hidden, by_cell = np.zeros((2, counts[0], keep.shape[1]), np.float32)
        end = len(gates)
        with numpy_on_one_thread(), np.errstate(all="ignore"):
            through_hidden = show * (1 - squashed**2)
            # Each gate's effect on the cell, or for the last on the output. The loop scales them.
            of_enter = new * enter * (1 - enter)
            of_keep = earlier_cells * keep * (1 - keep)
            of_new = enter * (1 - new**2)
            of_show = squashed * show * (1 - show)
            effects = np.stack([of_enter, of_keep, of_new, of_show], axis=1)
            by_gates = effects.reshape(gates.shape)
            for count in reversed(counts):
                now = slice(end - count, end)
                end -= count
                hidden = by_hidden[:count]
                cell = by_cell[:count]
                hidden += by_outputs[now]
                cell += hidden * through_hidden[now]
                effects[now, :3] *= cell[:, None]
                effects[now, 3] *= hidden
                cell *= keep[now]
                by_gates[now].dot(matrix, hidden)
        by_inputs = torch.from_numpy(by_gates)
        return by_inputs, by_inputs.T @ torch.from_numpy(earlier_hiddens), None, None, None
