import numpy as np
import pytest

from berth.envs.batched import RESET_STEP
from berth.errors import RequestError
from berth.training.reset_steps import ReplaceResetSteps
from tests.making import build, config, vec_env

WALK = ("env=my_tasks:Walk-v0", "vecenv.n_envs=3", "env.info_keys=[age]")


def episodes(*overrides, steps=60):
    """For each env, its real transitions under a policy that depends only on what it observes."""
    envs = vec_env(config(*overrides))
    envs.use_seeds(range(5, 5 + envs.num_envs))
    now, found = envs.reset(), [[] for _ in range(envs.num_envs)]
    for _ in range(steps):
        then, rewards, dones, infos = envs.step((now[:, 0] * 7 % 1 > 0.4).astype(int))
        for i, info in enumerate(infos):
            if RESET_STEP not in info:
                whole = {k: v for k, v in info.get("episode", {}).items() if k != "t"}
                end = info["terminal_observation"] if dones[i] else then[i]
                facts = (rewards[i], dones[i], info["TimeLimit.truncated"], info.get("age"), whole)
                found[i].append((now[i].tolist(), end.tolist(), *facts))
        now = then
    envs.close()
    return found


@pytest.mark.parametrize(
    "how",
    [
        "env.kwargs.mode=NextStep",
        "env.kwargs.mode=SameStep",
        "env.kwargs.mode=Disabled",
        "env.kwargs.mode=NextStep env.kwargs.deaf=true",
        "env.kwargs.mode=SameStep env.kwargs.tensors=true",
        "env.kwargs.mode=NextStep vecenv.restarts=1",
    ],
)
@pytest.mark.slow
def test_each_way_of_resetting_gives_dummys_transitions(how):
    expected = episodes(*WALK, "vecenv=dummy")
    assert {(done, cut) for _, _, _, done, cut, *_ in expected[0]} == {(0, 0), (1, 0), (1, 1)}
    for found, wanted in zip(episodes(*WALK, "vecenv=native", *how.split()), expected, strict=True):
        assert len(found) == 60 or ("deaf" in how and 40 < len(found) < 60)
        assert found == wanted[: len(found)]


@pytest.mark.parametrize("vecenv", ["envpool", "native"])
def test_cartpole_takes_the_steps_that_dummys_would(vecenv):
    """They draw their starts differently, so dummy's env is put in each state that they pass."""
    limit = "env.kwargs.max_episode_steps=14"
    dummy = vec_env(config("vecenv=dummy", "vecenv.n_envs=1"))
    endings = set()
    for transitions in episodes(f"vecenv={vecenv}", "vecenv.n_envs=2", limit, steps=150):
        age = 0
        for now, end, reward, done, cut, _, whole in transitions:
            assert age or max(map(abs, now)) <= 0.05
            dummy.reset()
            dummy.set_attr("state", np.array(now))
            action = np.array([np.float32(now[0]) * 7 % 1 > 0.4], int)
            [then], [wanted], [fell], [info] = dummy.step(action)
            age += 1
            assert end == pytest.approx(info.get("terminal_observation", then), abs=1e-5)
            assert (reward, done) == (wanted, fell or age == 14)
            if age != 14 or not fell:  # EnvPool counts a fall on the last step as a cut
                assert cut == (age == 14)
            if done:
                assert whole == {"r": age, "l": age}
                endings.add(cut)
                age = 0
    assert endings == {True, False}


@pytest.mark.parametrize("algo", ["algo.n_steps=32 algo.batch_size=32", "algo=dqn algo.n_steps=2"])
def test_no_step_that_was_only_a_reset_is_trained_on(algo):
    def rewards(*callbacks):
        model = build(*WALK, "vecenv=native", "env.kwargs.deaf=true", *algo.split())
        model.learn(96, list(callbacks))
        if hasattr(model, "replay_buffer"):
            return model.replay_buffer.observations[:32], model.replay_buffer.rewards[:32]
        return model.rollout_buffer.observations, None

    def terminal(observations):
        return ((abs(observations[..., 0]) > 1.5) | (observations[..., 1] >= 6)).any()

    assert terminal(rewards()[0])
    observations, earned = rewards(ReplaceResetSteps())
    assert not terminal(observations)
    assert earned is None or (earned == 1).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("vecenv=native env=Acrobot-v1", "no vector_entry_point"),
        ("env=my_tasks:Walks-v0", "Use vecenv=native"),
        ("env=my_tasks:Walk-v0 vecenv=native eval.video=true", "To be filmed"),
        ("vecenv=envpool env=CartPol-v1", "Did you mean CartPole-v1"),
        ("vecenv=envpool env.kwargs.colour=1", "Check env.kwargs"),
        ("vecenv=envpool env.wrappers=[a.B]", "take no wrappers"),
    ],
)
def test_what_cannot_be_batched_is_refused(overrides, message):
    with pytest.raises(RequestError, match=message):
        vec_env(config(*overrides.split()))


def test_masks_travel_with_the_step():
    model = build(
        "algo=maskable_ppo", "env=my_tasks:Doors-v0", "algo.n_steps=14", "algo.batch_size=14"
    )
    model.learn(14)
    # Once for each state, and once more for the first: not a second time for the learner.
    assert model.env.get_attr("asked") == [1 + 1 + 14]
