"""Each rule of the compiler must give what torch does. `make test-memory` runs this in valgrind."""

import copy
import functools
import os
import random
import re

import numpy as np
import pytest
import torch

from berth.jit.native import executable, machine, products
from berth.jit.native.executable import Executable
from berth.jit.native.lowering import FORMULAS, RULES, lower
from berth.jit.native.steps import InTorch
from berth.jit.rewriting import view_on
from berth.jit.tape import NotRecordable, address, record, tensors_in
from tests.engine.operators import USES, Maker

TRIALS = int(os.environ.get("RULE_TRIALS", "8"))
# Their sums spread a NaN or an infinity otherwise than torch's. What they leave finite must agree.
IN_ANOTHER_ORDER = ("attention", "layer_norm")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Apart:
    """An arena in which each temporary has its own allocation, for a memory checker to watch."""

    def __init__(self, steps, sizes):
        self._own = {storage: torch.UntypedStorage(size) for storage, size in sizes.items()}

    def address_of(self, access):
        own = self._own.get(access.storage)
        return access.start if own is None else own.data_ptr() + access.start - access.storage

    def moved(self, tensor):
        own = self._own.get(address(tensor))
        return tensor if own is None else view_on(tensor, own, 0)


def with_gradients(name, maker):
    """Return a call that gives the use's results, and the gradients of its arguments."""
    function, *arguments = USES[name](maker)
    weight = maker.tensor([])
    derives = "in place" not in name

    def is_float(each):
        return derives and isinstance(each, torch.Tensor) and each.is_floating_point()

    def call():
        given = [each.detach().requires_grad_() if is_float(each) else each for each in arguments]
        results = tensors_in(function(*given))
        derived = [each for each in results if each.requires_grad]
        if derived:
            seeds = [weight * torch.arange(each.numel()).view(each.shape).cos() for each in derived]
            leaves = list(filter(is_float, given))
            results += tensors_in(torch.autograd.grad(derived, leaves, seeds, allow_unused=True))
        return [each.detach() for each in results]

    return call


def recorded(name, seed):
    """Return a trial that torch accepts, or None."""
    maker = Maker(random.Random(f"{name} {seed}"), is_plain=not seed)
    torch.manual_seed(seed)
    try:
        call = with_gradients(name, maker)
        maker.fill(0)
        call()
    except (RuntimeError, TypeError, IndexError):
        return None
    try:
        return maker, call, *record(call)
    except NotRecordable:
        return None


def trials_of(name):
    trials = ((seed, recorded(name, seed)) for seed in range(100 * TRIALS))
    accepted = ((seed, *trial) for seed, trial in trials if trial)
    return (next(accepted) for _ in range(TRIALS))


def assert_gives_torchs(name, monkeypatch):
    arenas = executable.Arena, Apart
    for seed, maker, call, operations, results in trials_of(name):
        monkeypatch.setattr(executable, "Arena", arenas[seed % 2])
        replay = Executable(operations, results)
        for share_of_odd in (0, 0.02, 0.4):
            maker.fill(share_of_odd)
            before = [memory.clone() for memory in maker.memory]
            # Some of torch's gradients have a formula of their own for a recording.
            expected = [each.clone() for each in (*record(call)[1], *maker.memory)]
            for memory, values in zip(maker.memory, before, strict=True):
                memory.copy_(values)
            replay()
            for ours, theirs in zip((*results, *maker.memory), expected, strict=True):
                if share_of_odd and name in IN_ANOTHER_ORDER:
                    theirs = torch.where(ours.isfinite(), theirs, ours)
                assert_close(ours, theirs, f"seed {seed}, with {share_of_odd} of the values odd")


def assert_close(ours, theirs, trial):
    """A sum's error follows the size of its terms, which the largest entry stands in for."""
    finite = theirs.double().nan_to_num(0, 0, 0).abs()
    scale = max(1, finite.max().item()) if finite.numel() else 1
    tolerances = {"rtol": 1e-4, "atol": 2e-5 * scale} if ours.is_floating_point() else {}
    torch.testing.assert_close(
        ours, theirs, equal_nan=True, msg=lambda why: f"{trial}: {why}", **tolerances
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
def test_a_rule_gives_torchs_values_and_gradients(name, monkeypatch):
    assert_gives_torchs(name, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("lacks", ["avx512", "avx|fma|f16c"])
@pytest.mark.parametrize("name", ["addmm", "baddbmm", "gather", "log_softmax", "to"])
def test_it_does_on_a_cpu_with_narrower_vectors(name, lacks, monkeypatch):
    features = copy.copy(machine._features())
    features.update({feature: False for feature in features if re.match(lacks, feature)})
    monkeypatch.setattr(machine, "_features", lambda: features)
    monkeypatch.setattr(machine, "_engine", functools.cache(machine._engine.__wrapped__))
    monkeypatch.setattr(machine, "_kernels", {})
    monkeypatch.setattr(products, "_kernel_for", products._kernel_for.__wrapped__)
    assert_gives_torchs(name, monkeypatch)


@pytest.mark.slow
def test_those_trials_compile_every_rule():
    compiled = {
        operation.name
        for name in USES
        for _, _, _, operations, _ in trials_of(name)
        for operation in operations
        if not any(isinstance(step, InTorch) for step in lower(operation).steps)
    }
    assert (RULES | FORMULAS).keys() - compiled == set()


@pytest.mark.parametrize(
    ("name", "units"),
    [("exp", 2), ("expm1", 3), ("log", 2), ("log1p", 3), ("tanh", 3), ("sigmoid", 3)],
)
def test_a_function_is_within_a_few_units_of_the_last_place(name, units):
    bits = np.arange(0, 2**32, 8191, dtype=np.uint32)  # of every sign and exponent
    x = torch.from_numpy(bits.view(np.float32))
    operations, ours = record(getattr(x, name))
    ours.zero_()
    Executable(operations, [ours])()
    exact = getattr(x.double(), name)()
    is_finite = exact.float().isfinite()
    torch.testing.assert_close(ours[~is_finite], exact.float()[~is_finite], equal_nan=True)
    unit = np.spacing(exact.float().abs().numpy()[is_finite])
    if name == "sigmoid":  # as in torch, it is 0 where exp(-x) overflows
        unit = unit.clip(1e-38)
    assert ((ours - exact).abs().numpy()[is_finite] / unit).max() <= units


def test_layer_norm_makes_zeros_of_equal_entries_however_large():
    rows = torch.zeros(50, 7)
    operations, result = record(lambda: torch.nn.functional.layer_norm(rows, [7]))
    rows += torch.logspace(0, 8, 50)[:, None]
    Executable(operations, [result])()
    assert not result.any()


def test_attention_with_large_scores_has_a_gradient_as_exact_as_torchs():
    torch.manual_seed(0)
    *inputs, seed = (scale * torch.randn(64, 2, 6, 8) for scale in (10, 10, 1, 1))

    def gradient(dtype=torch.float32):
        leaves = [each.to(dtype).detach().requires_grad_() for each in inputs]
        attended = torch.nn.functional.scaled_dot_product_attention(*leaves)
        return torch.autograd.grad(attended, leaves[0], seed.to(dtype))[0]

    operations, result = record(gradient)
    Executable(operations, [result])()
    exact = gradient(torch.float64)
    assert (result - exact).abs().mean() < 1.5 * (gradient() - exact).abs().mean()
