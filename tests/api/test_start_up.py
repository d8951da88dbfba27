"""What a script has to wait for before it trains."""

SCRIPT = """
import functools, sys
from torch.optim import Optimizer
from berth import PPO

before = dict(vars(Optimizer))
model = PPO("MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, device="cpu").learn(8)
model.save("model.zip")
PPO.load("model.zip", device="cpu")
assert "torch._dynamo" not in sys.modules
assert dict(vars(Optimizer)) == before

saved = []

@functools.wraps(Optimizer.state_dict)
def state_dict(self):
    saved.append(self)
    return {}

Optimizer.state_dict = state_dict
model.get_parameters()
assert saved == [model.policy.optimizer]
print("done")
"""


def test_a_script_leaves_torchs_compiler_unloaded_and_its_optimisers_as_they_were(berth):
    berth.start_afresh()
    assert berth.python(SCRIPT) == "done\n"
