"""Given the same rollouts and minibatches, real gloo ranks make the update that SB3 makes alone."""

import pytest

from berth.config.algorithms import ALGOS
from tests import making
from tests.ranks import parity

# Adam turns the rounding in a gradient of zero, as before a batch norm, into a whole step.
TOLERANCES = {"crossq": 2e-2}
# In an update of 6 steps, or off-policy of 3. Two are for the advantages' and returns' moments.
COLLECTIVES = {"ppo": 8, "ppo, recipe": 8, "maskable_ppo": 8, "a2c": 3, "dqn": 3, "sac": 9}


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_ranks_make_one_process_s_update(count, tmp_path):
    results = parity.results_of(count, tmp_path)
    errors = {name: found["error"] for name, found in results.items()}
    assert {n: e for n, e in errors.items() if not e < TOLERANCES.get(n, 1e-4)} == {}
    assert all(len(set(found["updates"])) == 1 for found in results.values())
    assert results["ppo"]["explained"][1] == pytest.approx(results["ppo"]["explained"][0], abs=1e-5)
    assert results["ppo, target_kl"]["updates"] < results["ppo"]["updates"]
    assert {name: results[name]["collectives"] for name in COLLECTIVES} == COLLECTIVES
    assert {results[name]["backend"] for name in COLLECTIVES} == {"native"}


def test_every_algorithm_on_the_engine_has_a_case():
    tried = {
        making.config("preset=none", *case.split()).algo.name for case in parity.CASES.values()
    }
    assert tried == {name for name, spec in ALGOS.items() if spec.fast_class}
