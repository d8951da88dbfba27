"""One rank of the parity test: python -m tests.ranks.parity STORE RANK COUNT DEVICE [CASES...]

Each rank also trains a whole model on SB3's own code. It gives its own model its share of that
one's rollouts and minibatches, and prints how far apart their updates are.
"""

import contextlib
import hashlib
import itertools
import json
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from torch import nn

from berth.jit.program import Backend
from berth.ranks.joining import joined
from berth.ranks.meeting import Meeting
from berth.ranks.peers import Peers
from berth.sb3.build import build_model
from berth.sb3.compatibility import choose_policy
from berth.training.model_state import arrays_of
from tests import making
from tests.running import ROOT, finish

ENVS, STEPS, IN_A_BATCH, UPDATES = 8, 8, 4, 2
ON = f"algo.n_steps={STEPS} algo.learning_rate=3e-3 policy.net_arch=[16]"
PPO = f"{ON} algo.batch_size={STEPS * IN_A_BATCH} algo.n_epochs=3 algo.ent_coef=0.01"
LSTM = f"{PPO} policy.lstm_hidden_size=8"
OFF = (
    f"algo.batch_size={2 * ENVS} algo.learning_rate=3e-3 algo.buffer_size=800 policy.net_arch=[16]"
)
PENDULUM = "env=Pendulum-v1"
RECIPE = "algo.learning_rate=adaptive_3e-3 algo.shuffle_once=true algo.clip_networks_apart=true"
RECIPE += f" algo.linear_std=true {PENDULUM}"
OWN = "policy.features_extractor_class=my_ranks"
EXPLAINED = "train/explained_variance"
CASES = {
    "ppo": PPO,
    "ppo, eager": f"{PPO} {PENDULUM} engine.backend=eager",
    "ppo, target_kl": f"{PPO} algo.target_kl=0.002 algo.learning_rate=3e-2",
    "ppo, SGD and target_kl": f"{PPO} algo.target_kl=1e-4 policy.optimizer_class=SGD"
    " algo.learning_rate=0.3",
    "ppo, recipe": f"{PPO} {RECIPE} algo.normalize_advantage=rollout",
    "ppo, recipe by minibatch": f"{PPO} {RECIPE}",
    "ppo, own buffer": f"{PPO} algo.rollout_buffer_class=my_ranks.Buffer",
    "ppo, recorded extra loss": f"{PPO} algo.class=my_ranks.Predicting",
    "ppo, extra loss in Python": f"{PPO} algo.class=my_ranks.Choosy algo.target_kl=1",
    "ppo, batch norm": f"{PPO} {OWN}.Normed",
    "ppo, rare branch": f"{PPO} {OWN}.Rare",
    "a2c": f"algo=a2c {ON} algo.normalize_advantage=true",
    "maskable_ppo": f"algo=maskable_ppo env=my_tasks:Doors-v0 {PPO}",
    "ppo_lstm": f"algo=ppo_lstm {LSTM}",
    "ppo_lstm, recipe": f"algo=ppo_lstm {LSTM} {RECIPE} algo.normalize_advantage=rollout",
    "maskable_ppo_lstm": f"algo=maskable_ppo_lstm env=my_tasks:Doors-v0 {LSTM}",
    "dqn": f"algo=dqn {OFF}",
    "qrdqn": f"algo=qrdqn {OFF} policy.n_quantiles=5",
    "sac": f"algo=sac {PENDULUM} {OFF}",
    "sac, extra loss in Python": f"algo=sac {PENDULUM} {OFF} algo.class=my_ranks.Calm",
    "tqc": f"algo=tqc {PENDULUM} {OFF} policy.n_quantiles=5",
    "crossq": f"algo=crossq {PENDULUM} {OFF} algo.policy_delay=1",
    "td3": f"algo=td3 {PENDULUM} {OFF} algo.target_policy_noise=0",
    "ddpg": f"algo=ddpg {PENDULUM} {OFF}",
}


def build(overrides, n_envs, device, ranks=None):
    config = making.config("preset=none", "vecenv=dummy", *overrides.split())
    config = replace(config, vecenv=replace(config.vecenv, n_envs=n_envs))
    envs = making.wrap(making.vec_env(config), config)
    is_eager = config.engine.backend == "eager" or config.algo.why_always_eager or device != "cpu"
    backend = Backend("eager" if is_eager else "native") if ranks else None
    policy = choose_policy(config, envs.observation_space)
    model = build_model(config, envs, policy, device, backend, ranks)
    model.set_logger(Logger(None, []))
    return model, model._setup_learn(10**6)[1]


def collect(model, callback):
    if hasattr(model, "rollout_buffer"):
        model.collect_rollouts(model.env, callback, model.rollout_buffer, STEPS)
        return model.rollout_buffer
    steps = model.train_freq._replace(frequency=STEPS)
    model.collect_rollouts(model.env, callback, steps, model.replay_buffer, None, 10**6)
    return model.replay_buffer


def own_envs(ranks):
    """Those of each minibatch are spread over all the ranks."""
    each = IN_A_BATCH // ranks.count
    return np.arange(ENVS).reshape(-1, ranks.count, each)[:, ranks.number].ravel()


@contextlib.contextmanager
def same_samples(model):
    """On-policy minibatches are whole envs, in order. Off-policy ones are two steps of each."""
    rows = np.random.RandomState(0)
    are_steps = itertools.cycle([True, False])

    def integers(low, high=None, size=None):
        if size is None:
            return 0
        if next(are_steps):
            return rows.randint(high, size=2).repeat(model.n_envs)
        return np.tile(np.arange(model.n_envs), 2)

    ours = mock.Mock(wraps=np, **{"random.permutation": np.arange, "random.randint": integers})
    ours.ndarray, ours.float32 = np.ndarray, np.float32
    with contextlib.ExitStack() as patches:
        engine = getattr(model, "fast_engine", None)
        if engine and engine.backend and engine.support.has_stock_buffer and not calls_sb3(model):
            # Where NumPy itself was patched, the engine would leave the buffer to SB3.
            for module in ("berth.learn.storage", "berth.sb3.recurrent_buffers"):
                patches.enter_context(mock.patch(f"{module}.np", ours))
        else:
            patches.enter_context(mock.patch("numpy.random.permutation", np.arange))
            patches.enter_context(mock.patch("numpy.random.randint", integers))
        yield


def calls_sb3(model):
    engine = model.fast_engine
    is_recipe = type(engine).__name__ == "RecipeEngine"
    return is_recipe or (hasattr(model, "replay_buffer") and (engine._extras or not engine.is_flat))


def weights(model):
    modules = nn.ModuleList(each for each in vars(model).values() if isinstance(each, nn.Module))
    tensors = [*modules.parameters(), *modules.buffers()]
    tensors += filter(torch.is_tensor, [getattr(model, "log_ent_coef", None)])
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def compare(overrides, ranks, device):
    whole, of_whole = build(overrides, ENVS, device)
    part, of_part = build(overrides, ENVS // ranks.count, device, ranks)
    before = weights(whole)
    collectives = []
    for _ in range(UPDATES):
        source = collect(whole, of_whole)
        if hasattr(part, "replay_buffer"):
            target = part.replay_buffer
            target.pos = source.pos
        else:
            target = collect(part, of_part)
        for name, array in arrays_of(source):
            axis = 2 if "states_" in name else 1
            if array.ndim > 1:
                dict(arrays_of(target))[name][...] = array.take(own_envs(ranks), axis)
        arguments = (3, whole.batch_size) if hasattr(whole, "replay_buffer") else ()
        start = ranks.collectives
        for model in (whole, part):
            with same_samples(model):
                model.train(*arguments)
        collectives.append(ranks.collectives - start)
    change = weights(whole) - before
    return {
        "error": float((weights(part) - weights(whole)).norm() / change.norm()),
        "updates": [whole._n_updates, part._n_updates],
        "weights": hashlib.sha256(weights(part).numpy()).hexdigest(),
        "explained": [float(each.logger.name_to_value[EXPLAINED]) for each in (whole, part)],
        "collectives": collectives[-1],
        "backend": part.fast_engine.backend.name,
    }


def results_of(count, folder, device="cpu", cases=(), env=None):
    """Start that many ranks, check that they end with the same bits, and return rank 0's."""
    command = [sys.executable, "-m", __spec__.name, str(folder / "store")]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": env}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(count):
            arguments = [*command, str(rank), str(count), device, *cases]
            ranks.append(stack.enter_context(subprocess.Popen(arguments, cwd=ROOT, **options)))
            stack.callback(ranks[-1].kill)
        printed = [finish(rank).stdout.splitlines()[-1] for rank in ranks]
    first, *others = map(json.loads, printed)
    for name, found in first.items():
        assert all(other[name]["weights"] == found["weights"] for other in others), name
    return first


def without_noise(shape, dtype, device):
    return torch.full(shape, 0.3, dtype=dtype, device=device)


def main(store, rank, count, device, *cases):
    sys.path.insert(0, "tests/user")
    torch.set_num_threads(1)
    torch.distributions.normal._standard_normal = without_noise
    plan = making.plan_for(making.config("device=cpu"), making.node([]))
    plan = replace(plan, rank=replace(plan.rank, number=int(rank), count=int(count)))
    with joined(Meeting(store), plan, Peers(), print) as ranks:
        found = {name: compare(CASES[name], ranks, device) for name in cases or CASES}
        ranks.share(None)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
