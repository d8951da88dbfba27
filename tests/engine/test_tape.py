"""A rewritten tape, replayed on new inputs, must give what torch itself gives."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.jit.guards import Guards
from berth.jit.native.executable import Executable
from berth.jit.program import Backend, Jit
from berth.jit.tape import CheckFailed, NotRecordable, check_not_nan, record

# Each takes a matrix, weights and biases, and keeps the matrix's shape.
LAYERS = {
    "linear": lambda x, w, b: torch.nn.functional.linear(x, w, b),
    "tanh": lambda x, w, b: x.tanh(),
    "relu": lambda x, w, b: x.relu(),
    "log_softmax": lambda x, w, b: x.log_softmax(1),
    "softmax": lambda x, w, b: x.softmax(-1),
    "normalised": lambda x, w, b: x - x.logsumexp(-1, keepdim=True),
    "less a column": lambda x, w, b: x - x.gather(-1, x.argmin(1, keepdim=True)),
    "sampled": lambda x, w, b: x + torch.multinomial(x.detach().softmax(1), 1, True),
    "layer norm": lambda x, w, b: x + torch.nn.functional.layer_norm(x + b, x.shape[1:], eps=1.0),
    "leaky at random": lambda x, w, b: torch.nn.functional.rrelu(x, training=True),
    "by a column": lambda x, w, b: x * x.sum(1, keepdim=True).tanh(),
    "by a row": lambda x, w, b: x - b,
    "less the best": lambda x, w, b: x - x.detach().amax(1, keepdim=True),
    "constants": lambda x, w, b: x + torch.arange(x.shape[1]).float() * torch.ones_like(x),
    "a changed constant": lambda x, w, b: x + torch.ones_like(x).add_(x.detach()),
    "noise": lambda x, w, b: x + torch.empty_like(x).normal_(),
    "rotated": lambda x, w, b: torch.cat([x[:, 1:], x[:, :1]], 1),
    "stacked": lambda x, w, b: torch.stack([x, 2 * x]).mean(0),
    "picked": lambda x, w, b: x + x.detach().gather(1, x.detach().argmax(1, keepdim=True)),
    "complex": lambda x, w, b: (torch.complex(x, x + 1) * torch.complex(b, b).conj()).conj().imag,
    "far below zero": lambda x, w, b: x + (x.detach().round() - 1e9).softmax(-1),
    "masked": lambda x, w, b: torch.where(x > b, x, 0.5 * x),
}


def replay_of(function):
    operations, result = record(function)
    return Executable(operations, [result]), result


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(sorted(LAYERS)), max_size=5),
    st.sampled_from([1, 3, 40, 300]),
    st.sampled_from([1, 2, 4, 5, 64]),
)
def test_a_replay_gives_torchs_values_and_gradients(names, rows, width):
    x, w, b = torch.zeros(rows, width), torch.zeros(width, width), torch.zeros(width)
    gradient = torch.zeros(w.numel() + b.numel())
    homes = [gradient[: w.numel()].view_as(w), gradient[w.numel() :]]

    def step():
        leaves = [w.detach().requires_grad_(), b.detach().requires_grad_()]
        y = x
        for name in ["linear", *names]:
            y = LAYERS[name](y, *leaves)
        torch._foreach_copy_(homes, list(torch.autograd.grad((y**2).mean(), leaves)))
        return y.detach()

    replay, result = replay_of(step)
    for seed in (0, 1):
        torch.manual_seed(seed)
        for tensor, scale in ((x, 1), (w, width**-0.5), (b, 1)):
            tensor.normal_(0, scale)
        before = torch.get_rng_state()
        expected = step(), gradient.clone()
        torch.set_rng_state(before)
        gradient.fill_(np.nan)
        replay()
        torch.testing.assert_close((result, gradient), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("factor", [1.0, 0.5, np.nan])
def test_scaling_in_place_follows_its_factor(factor):
    vector, by = torch.ones(5000), torch.tensor(1.0)
    replay, _ = replay_of(lambda: vector.mul_(by))
    by.fill_(factor)
    replay()
    np.testing.assert_array_equal(vector, np.full(5000, factor))


def test_a_copy_is_kept_where_its_destination_is_read_first():
    source, kept = torch.zeros(3), torch.zeros(3)

    def step():
        doubled = 2 * source
        earlier = kept + 0
        torch._foreach_copy_([kept], [doubled])
        return earlier

    replay, earlier = replay_of(step)
    source.fill_(1)
    replay()
    assert (earlier.tolist(), kept.tolist()) == ([0] * 3, [2] * 3)


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_distribution_of_logits_that_are_not_finite_is_torchs(rows, odd):
    logits = torch.zeros(rows, 3)

    def step():
        return torch.cat([logits.softmax(-1), logits.logsumexp(-1, keepdim=True)], 1)

    replay, result = replay_of(step)
    logits.normal_()[:, 1] = odd
    replay()
    expected = step()
    if odd == np.inf:  # torch gives a whole row of NaN, and one is enough to be refused
        assert result[:, :3].isnan().any(1).all()
        result, expected = result[:, 3], expected[:, 3]
    torch.testing.assert_close(result, expected, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 4, 300])
@pytest.mark.parametrize("beyond", [-1, 3])
def test_an_index_beyond_its_row_fails(rows, beyond):
    table, index = torch.randn(rows, 3), torch.zeros(rows, 1, dtype=torch.long)
    replay, picked = replay_of(lambda: table.gather(1, index))
    index[0] = 2
    replay()
    assert torch.equal(picked, table.gather(1, index))
    index[0] = beyond
    with pytest.raises(CheckFailed):
        replay()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * x.sum().item(), "value into Python"),
        (lambda x: x * int(x.argmax()), "value into Python"),
        (lambda x: x[x > 0], "depends on values"),
        (lambda x: x.nonzero(), "depends on values"),
        (lambda x: x.requires_grad_().sgn().sum().backward(), "Use sign"),
    ],
)
def test_what_depends_on_values_is_not_recorded(function, message):
    with pytest.raises(NotRecordable, match=message):
        record(lambda: function(torch.ones(3)))


def test_an_epoch_in_one_call_gives_the_bits_of_its_minibatches_and_stops_at_a_check():
    def train(rows, in_one_call):
        total = torch.zeros(3)

        def step(batch):
            check_not_nan(batch)
            return total.mul_(0.9).add_(batch.tanh().sum(0)) * 2

        jit = Jit(torch.device("cpu"), on_failure=pytest.fail, rebuild=pytest.fail)
        jit.backend = Backend("native")
        jit.state.append(total)
        program = jit.program(step, Guards())
        program(rows[:4])
        order = np.arange(len(rows))[::-1]
        if in_one_call:
            return program.on_minibatches([rows], order, 4), total
        return [program(rows[order[at : at + 4]]) for at in (0, 4, 8)], total

    rows = np.random.default_rng(0).normal(size=(14, 3)).astype(np.float32)
    expected, total = train(rows, in_one_call=False)
    done, after = train(rows, in_one_call=True)
    np.testing.assert_equal((done, after.numpy()), (expected, total.numpy()))
    rows[4] = np.nan  # in the third minibatch
    done, total = train(rows, in_one_call=True)
    np.testing.assert_equal((done, 2 * total.numpy()), (expected[:2], expected[1]))


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(sorted(LAYERS)), min_size=2, max_size=5),
    st.sampled_from([3, 40, 64]),
    st.sampled_from([2, 9, 32]),
)
def test_fusing_changes_no_bit(names, rows, width):
    """So it does not matter to a run which further results a callback has it keep."""
    x, w, b = torch.randn(rows, width), torch.randn(width, width) / width, torch.randn(width)

    def step():
        y = x
        leaves = [w.detach().requires_grad_(), b.detach().requires_grad_()]
        for name in ["linear", *names]:
            y = LAYERS[name](y, *leaves)
        return torch.autograd.grad((y**2).mean(), leaves)[1]

    def replayed():
        replay, result = replay_of(step)
        torch.manual_seed(0)
        replay()
        return result

    with mock.patch("berth.jit.native.fusion._together", return_value=None):
        unfused = replayed()
    np.testing.assert_array_equal(replayed(), unfused)
