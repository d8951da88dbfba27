"""Train on a batch of envs in this process, on the device path or on the host's."""

from stable_baselines3.common.logger import Logger

from berth.envs.vecenv import settled
from berth.jit.program import Backend
from berth.sb3.algorithm import engine_of, synchronise
from berth.sb3.build import build_model
from berth.sb3.compatibility import choose_policy
from berth.training.learn_steps import FunctionCallback, LearnSteps
from berth.training.simulation import Simulation
from tests.making import config, vec_env, wrap

SMALL = {
    "ppo": "algo.n_steps=16 algo.batch_size=64 algo.n_epochs=2",
    "maskable_ppo": "algo.n_steps=16 algo.batch_size=64 algo.n_epochs=2",
    "a2c": "algo.n_steps=16",
    "sac": "algo.learning_starts=0 algo.batch_size=16 algo.buffer_size=400 env.action_limit=1",
}
LSTM = "policy=lstm policy.lstm_hidden_size=6"
RNNS = "policy=lstm policy.class=berth.sb3.rnn_policy.MultiInputRnnPolicy +policy.kwargs="
GRU = RNNS + "{actor_rnn:{kind:gru,units:5,layers:2},critic_rnn:{kind:lstm,units:7,layers:1}}"


class Learner:
    def __init__(self, case, backend=None, *, on_host=False, callbacks=(), device="cpu"):
        algo, env, *more = case.split()
        usual = f"algo={algo} env=my_simulators:{env} vecenv=native vecenv.n_envs=8"
        small = SMALL.get(algo, SMALL["sac"]).split()
        settings = config(*usual.split(), "policy.net_arch=[16]", *small, *more)
        bare = vec_env(settings)
        settings = settled(settings, bare)
        envs = wrap(bare, settings)
        policy = choose_policy(settings, envs.observation_space)
        backend = None if settings.engine.name == "sb3" else backend or Backend()
        self.model = model = build_model(settings, envs, policy, device, backend)
        model.set_logger(Logger(None, []))
        self.steps = LearnSteps(model, 10**6, FunctionCallback(), list(callbacks))
        self.steps.start_callbacks()
        self.data = None if on_host else Simulation(settings, model, bare.pool).start()
        self.engine = engine_of(model)

    def collect(self, rollouts=1):
        for _ in range(rollouts):
            assert self.steps.collect()
        synchronise(self.model)
        return self.model

    def learn(self, rollouts):
        for _ in range(rollouts):
            assert self.steps.collect()
            self.steps.update()
        return self.model
