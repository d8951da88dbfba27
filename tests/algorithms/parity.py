"""Train one small case on both engines, and compare all that they leave."""

from types import FunctionType
from unittest import mock

import numpy as np
import pytest
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from berth.sb3.build import build_model
from berth.sb3.compatibility import choose_policy
from berth.sb3.startup_check import disagreement
from tests.making import config, vec_env, wrap

TF_LIKE = "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike"
MASKED = "env.wrappers=[my_envs.Masked]"
SMALL = {
    "ppo": "algo.n_steps=8 algo.batch_size=6 algo.n_epochs=2",
    "maskable_ppo": "algo.n_steps=8 algo.batch_size=6 algo.n_epochs=2",
    "ppo_lstm": "algo.n_steps=8 algo.batch_size=6 algo.n_epochs=2 policy.lstm_hidden_size=7",
    "a2c": "algo.n_steps=8",
    "dqn": "algo.gradient_steps=2 algo.target_update_interval=10 algo.learning_rate=1e-3",
    "qrdqn": "algo.gradient_steps=2 algo.target_update_interval=10 algo.learning_rate=1e-3 "
    "policy.n_quantiles=7",
    "tqc": "policy.n_quantiles=7",
    "crossq": "algo.gradient_steps=2 algo.learning_rate=1e-4",
}
SMALL["maskable_ppo_lstm"] = SMALL["ppo_lstm"]
OFF_POLICY = "algo.learning_starts=16 algo.batch_size=8 algo.buffer_size=30 algo.train_freq=2"
CASES = [
    *(f"{algo} discrete" for algo in ("ppo", "a2c", "dqn")),
    *(f"{algo} box" for algo in ("ppo", "a2c", "sac", "td3", "ddpg")),
    *(
        f"{algo} box env.normalize=true algo.learning_rate=lin_1e-3"
        for algo in ("ppo", "a2c", "sac", "td3", "ddpg")
    ),
    *(f"{algo} box64 algo.use_sde=true algo.sde_sample_freq=3" for algo in ("ppo", "a2c", "sac")),
    *(f"{algo} box64 algo.action_noise.std=0.3" for algo in ("sac", "td3", "ddpg")),
    *(f"{algo} box64 env.kwargs.observe=dict" for algo in ("ppo", "sac", "td3")),
    *(f"{algo} discrete env.kwargs.observe=image" for algo in ("ppo", "dqn")),
    *(
        f"{algo} box64 env.kwargs.observe=box64 policy.features_extractor_class=my_nets.Normed "
        f"policy.share_features_extractor={shared} vecenv.n_envs=4"
        for algo in ("a2c", "sac", "td3")
        for shared in ("true", "false")
    ),
    # Wide enough for the tape to share memory, and to leave the larger operations to torch.
    "ppo box policy.net_arch=[200,200] vecenv.n_envs=24 algo.batch_size=192",
    "dqn discrete policy.net_arch=[200,200] algo.batch_size=64",
    "sac box policy.net_arch=[160,160] algo.batch_size=128",
    "td3 box policy.net_arch=[160,160] algo.batch_size=128 algo.learning_rate=1e-4",
    *(f"maskable_ppo {kind} {MASKED}" for kind in ("discrete", "multi_discrete", "multi_binary")),
    f"maskable_ppo discrete {MASKED} env.kwargs.observe=dict algo.ent_coef=0.1 algo.target_kl=1e-4",
    "ppo box policy.net_arch=[]",
    "ppo discrete algo.batch_size=4 algo.n_epochs=5",  # several epochs in one call
    "ppo box policy.net_arch=[128,256] vecenv.n_envs=8 algo.batch_size=64",  # products in strips
    "sac box64 policy.net_arch=[1] algo.batch_size=1 vecenv.n_envs=1",
    "ppo multi_discrete algo.ent_coef=0.1",
    "ppo multi_binary algo.ent_coef=0.1",
    "ppo box algo.ent_coef=0.1 algo.normalize_advantage=false algo.max_grad_norm=100",
    "ppo discrete env.kwargs.observe=discrete",
    "ppo discrete env.kwargs.observe=multi_discrete",
    "ppo discrete algo.batch_size=5 policy.activation_fn=GELU",
    "ppo box algo.clip_range=lin_0.02 algo.clip_range_vf=lin_0.01 algo.learning_rate=3e-3",
    "ppo box algo.target_kl=0.001 algo.learning_rate=3e-3 algo.n_epochs=6",
    "ppo box64 algo.use_sde=true policy.squash_output=true algo.ent_coef=0.1 "
    "policy.log_std_init=-1",
    "ppo box64 algo.use_sde=true policy.use_expln=true policy.full_std=false vecenv.n_envs=1",
    "ppo box policy.optimizer_class=AdamW policy.optimizer_kwargs.weight_decay=0.5",
    "ppo box policy.optimizer_kwargs={weight_decay:0.1,betas:[0.5,0.9]}",
    "a2c discrete algo.normalize_advantage=true algo.use_rms_prop=false algo.gae_lambda=0.8",
    f"a2c box policy.optimizer_class={TF_LIKE} policy.optimizer_kwargs.weight_decay=0.1",
    "dqn discrete env.normalize=true algo.learning_rate=lin_1e-3 algo.max_grad_norm=0.1",
    "dqn discrete env.kwargs.observe=image env.normalize.norm_obs=false env.frame_stack=2",
    "td3 box env.normalize=true env.frame_stack=2",
    "dqn discrete algo.n_steps=3 algo.tau=0.5",
    "dqn discrete algo.optimize_memory_usage=true "
    "algo.replay_buffer_kwargs.handle_timeout_termination=false",
    "sac box algo.ent_coef=0.2 algo.gradient_steps=3 algo.target_update_interval=2 "
    "policy.n_critics=3",
    "sac box64 algo.n_steps=2 algo.target_entropy=-5 algo.ent_coef=auto_0.1",
    "td3 box64 algo.policy_delay=3 algo.gradient_steps=-1 "
    "algo.action_noise.type=ornstein_uhlenbeck",
]
# sb3-contrib's off-policy algorithms. `make quick` has time for the first three.
CONTRIB_CASES = [
    *("tqc box", "qrdqn discrete", "crossq box"),
    *(
        f"{algo} {options}"
        for algo in ("tqc", "crossq")
        for options in (
            "box64 algo.use_sde=true algo.sde_sample_freq=3 algo.use_sde_at_warmup=true",
            "box env.normalize=true algo.learning_rate=lin_1e-4 algo.action_noise.std=0.3",
            "box64 algo.n_steps=2 algo.target_entropy=-5 algo.ent_coef=auto_0.1 policy.n_critics=1",
            "box64 env.kwargs.observe=box64 policy.features_extractor_class=my_nets.Normed "
            "policy.share_features_extractor=true vecenv.n_envs=4",
        )
    ),
    "tqc box algo.ent_coef=0.2 algo.gradient_steps=3 algo.target_update_interval=2 algo.tau=0.5 "
    "policy.n_critics=3 algo.top_quantiles_to_drop_per_net=5",
    "tqc box64 env.kwargs.observe=dict algo.top_quantiles_to_drop_per_net=0 policy.n_quantiles=1",
    "tqc box policy.n_quantiles=25 algo.batch_size=64",
    "crossq box algo.ent_coef=0.2 algo.policy_delay=1 algo.gradient_steps=-1 policy.n_critics=3",
    "crossq box policy.kwargs={renorm_warmup_steps:3,batch_norm_momentum:0.3,batch_norm_eps:0.01}",
    "crossq box policy.kwargs.batch_norm=false algo.policy_delay=2",
    "qrdqn discrete env.normalize=true algo.learning_rate=lin_1e-3 algo.max_grad_norm=0.1",
    "qrdqn discrete algo.n_steps=3 algo.tau=0.5 policy.n_quantiles=200",
    "qrdqn discrete env.kwargs.observe=image",
    "qrdqn discrete env.kwargs.observe=dict policy.n_quantiles=1",
    "qrdqn discrete algo.optimize_memory_usage=true algo.exploration_fraction=0.3 "
    "algo.replay_buffer_kwargs.handle_timeout_termination=false",
]


def settings_for(case):
    algo, actions, *more = case.split()
    usual = f"env=my_envs:Shapes-v0 env.kwargs.act={actions} vecenv=dummy vecenv.n_envs=2"
    small = f"{'' if algo.endswith(('ppo', 'a2c', 'lstm')) else OFF_POLICY} {SMALL.get(algo, '')}"
    return config(f"algo={algo}", "policy.net_arch=[16,12]", *usual.split(), *small.split(), *more)


class Unseeing(BaseCallback):
    """As the application's own callback, it lets the engine leave out what users might look at."""

    reads_locals = False

    def _on_step(self):
        return True


def built(case, backend, device="cpu"):
    settings = settings_for(case)
    envs = wrap(vec_env(settings), settings)
    model = build_model(
        settings, envs, choose_policy(settings, envs.observation_space), device, backend
    )
    model.set_logger(Logger(None, []))
    return model


def as_if_of(kind, function):
    """The function, as if that class's module defined it: so not as code of the user's."""
    home = {"__name__": kind.__module__}
    return FunctionType(function.__code__, home, closure=function.__closure__)


def train(model, callback=None, steps=24, **options):
    # Schedules stop halfway: at a clip range of zero, rounding decides which side a sample is on.
    advance = BaseAlgorithm._update_current_progress_remaining
    halfway = lambda self, done, total: advance(self, done, 2 * total)  # noqa: E731
    halfway = as_if_of(BaseAlgorithm, halfway)
    with mock.patch.object(BaseAlgorithm, "_update_current_progress_remaining", halfway):
        model.learn(steps * model.n_envs, callback, log_interval=None, **options)
    return model


def trained(case, backend, device="cpu", callback=None, watched=True):
    return train(built(case, backend, device), callback if watched else Unseeing())


def close(ours, theirs, what):
    ours, theirs = (np.asarray(torch.as_tensor(x).detach().cpu(), float) for x in (ours, theirs))
    scale = max(np.abs(theirs[np.isfinite(theirs)]).max(initial=0), 1e-3)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=2e-4 * scale, err_msg=what)


def assert_alike(fast, stock):
    assert (fast.num_timesteps, fast._n_updates) == (stock.num_timesteps, stock._n_updates)
    assert fast._n_updates >= 3
    ours = fast.get_parameters()
    for part, theirs in stock.get_parameters().items():
        if "optimizer" in part:
            assert ours[part]["param_groups"] == theirs["param_groups"]
            stepped = [{i for i, s in each["state"].items() if s} for each in (ours[part], theirs)]
            assert stepped[0] == stepped[1]
            for index, state in theirs["state"].items():
                for name, value in state.items():
                    close(ours[part]["state"][index][name], value, f"{part} {index} {name}")
        else:
            for name, value in theirs.items():
                close(ours[part][name], value, name)
    columns = ("actions", "rewards")
    if hasattr(stock, "rollout_buffer"):
        for name in (*columns, "values", "log_probs", "advantages", "returns"):
            mine, other = (getattr(model.rollout_buffer, name) for model in (fast, stock))
            close(mine, other, name)
    else:
        for name in columns:
            close(getattr(fast.replay_buffer, name), getattr(stock.replay_buffer, name), name)
    logged, expected = fast.logger.name_to_value, stock.logger.name_to_value
    expected = {name: float(value) for name, value in expected.items()}
    assert logged == pytest.approx(expected, rel=2e-3, abs=2e-5, nan_ok=True)


def start_up_check(case, backend, device="cpu"):
    return disagreement(built(case, backend, device), backend)
