import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from berth.config.algorithms import ALGOS
from berth.config.fields import field_names
from berth.errors import RequestError
from berth.hydra_adapter.searches import parse_space
from berth.sweeps.space import Space, default_space


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("interval(0,1)", FloatDistribution(0, 1)),
        ("tag(log, interval(1e-5, 1e-2))", FloatDistribution(1e-5, 1e-2, log=True)),
        ("int(interval(1,9))", IntDistribution(1, 9)),
        ("range(2,9,3)", IntDistribution(2, 8, step=3)),
        ("choice(a,'b c')", CategoricalDistribution(["a", r"b\ c"])),
        ("[8],[8,8]", CategoricalDistribution(["[8]", "[8,8]"])),
    ],
)
def test_hydras_syntax(typed, expected):
    space = parse_space(["x=1,2", "y=3", f"x={typed}"])
    assert space == Space(["y=3"], {"x": expected})


def test_a_range_that_cannot_be_searched():
    with pytest.raises(RequestError, match="cannot be searched"):
        parse_space(["x=tag(log,interval(0,1))"])


@pytest.mark.parametrize("algo", sorted(set(ALGOS) - {"trpo", "crossq", "ars"}))
def test_a_default_space_has_the_algorithms_keys_and_yields_to_typed_ones(algo):
    space = parse_space([*default_space(algo), "algo.gamma=0.5"])
    keys = {key.removeprefix("algo.") for key in space.searched}
    assert {"learning_rate"} < keys <= set(field_names(ALGOS[algo])) - {"gamma"}
