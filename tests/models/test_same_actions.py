"""A model gives the same actions in training, `evaluate`, `Run.policy` and ONNX."""

import copy
import json

import gymnasium as gym
import my_wrappers
import numpy as np
import onnxruntime
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from berth import BerthError, Run
from berth.state.wrappers import Effect, effect_of, layers_of
from tests.making import exported, played, saved_run

ARM = ("env=my_wrappers:Arm", "vecenv=dummy", "policy.net_arch=[8]", "eval.episodes=2")
ALGOS = {
    "ppo": ("algo.n_steps=16", "algo.batch_size=16", "algo.n_epochs=1", "algo.learning_rate=0.03"),
    "sac": ("algo=sac", "algo.buffer_size=99", "algo.learning_starts=99"),
}
STOCK = "gymnasium.wrappers."
NORMALIZE = f"{STOCK}NormalizeObservation"
RESCALE = f"{{{STOCK}RescaleAction:{{min_action:0,max_action:1}}}}"
IN_ONNX = (
    *(NORMALIZE, RESCALE, f"{STOCK}FlattenObservation", f"{STOCK}NormalizeReward"),
    *(f"my_wrappers.{name}" for name in ("Features", "Welford", "Halved", "Shaped", "Projected")),
)
STATEFUL = (
    *(
        f"{{{STOCK}FrameStackObservation:{{stack_size:2}}}}",
        f"{{{STOCK}DelayObservation:{{delay:1}}}}",
    ),
    *(
        f"my_wrappers.{name}"
        for name in ("Peak", "Lagged", "Change", "Windowed", "EachEpisode", "Ramp")
    ),
)
UNSHRUNK = (Phase.explicit, Phase.generate)  # each example trains


def stacks(wrappers):
    normalize = st.sampled_from(["false", "true", "{clip_obs:0.5,epsilon:0.3}"])
    chosen = st.lists(st.sampled_from(wrappers), max_size=3)
    return st.tuples(chosen, normalize, st.integers(1, 3), st.sampled_from(list(ALGOS)))


def train(folder, wrappers=(), normalize="false", frames=1, algo="ppo", *more):
    stack = f"env.wrappers=[{','.join(wrappers)}]", f"env.normalize={normalize}"
    return saved_run(folder, *ARM, *ALGOS[algo], *stack, f"env.frame_stack={frames}", *more)


def in_training(model, seed):
    """An episode's return in the training env, were that to learn nothing more."""
    envs = model.env
    if normalizer := model.get_vec_normalize_env():
        normalizer.training = False
    layers = layers_of(envs.unwrapped.envs[0])
    for layer in layers:
        if isinstance(layer, gym.wrappers.NormalizeObservation):
            layer.update_running_mean = False
    names = ("seen", "centre", "peak")
    learnt = [{k: v for k, v in vars(layer).items() if k in names} for layer in layers]
    learnt = copy.deepcopy(learnt)

    def unlearn():
        for layer, values in zip(layers, copy.deepcopy(learnt), strict=True):
            vars(layer).update(values)

    envs.unwrapped.use_seeds([seed])
    observations, dones = envs.reset(), [False]
    while not dones[0]:
        unlearn()
        observations, _, dones, infos = envs.step(
            model.predict(observations, deterministic=True)[0]
        )
    unlearn()
    return infos[0]["episode"]["r"]


def episode(env, act, seed):
    """The return of the env that lies beneath any wrappers."""
    observation, done, total = env.reset(seed=seed)[0], False, 0
    while not done:
        observation, reward, _, done, _ = env.step(act(observation, env.unwrapped.age == 0))
        total += reward
    has_meter = env.has_wrapper_attr("episode_so_far")
    return env.get_wrapper_attr("episode_so_far")()["r"] if has_meter else total


def with_policy(policy):
    return lambda seen, starts: policy.predict(seen, None, starts, deterministic=True)[0]


def with_graph(graph):
    session, past = onnxruntime.InferenceSession(graph), {}

    def act(observation, starts):
        for port in session.get_inputs()[1:] if starts else ():
            dtype = {"tensor(float)": np.float32, "tensor(double)": np.float64}[port.type]
            past[port.name] = np.zeros((1, *port.shape[1:]), dtype)
        actions, *frames = session.run(None, {"observation": observation[None], **past})
        past.update(zip(list(past), frames, strict=True))
        return actions[0]

    return act


def assert_same_everywhere(folder, model, onnx=False, **arm):
    run, episodes = Run(folder), played(folder)
    ways = [
        (my_wrappers.Arm(**arm), with_policy(run.policy(wrappers="inside"))),
        (run.make_env(), with_policy(run.policy(wrappers="outside"))),
    ]
    if onnx:
        ways.append((my_wrappers.Arm(**arm), with_graph(exported(folder, "inside")[0])))
    for each in episodes:
        found = [each.reward, *(episode(env, act, each.seed) for env, act in ways)]
        np.testing.assert_allclose(found, in_training(model, each.seed), rtol=1e-3, atol=1e-3)
    assert any(each.reward for each in episodes)


@settings(max_examples=8, phases=UNSHRUNK)
@given(stacks(IN_ONNX + STATEFUL))
@example(([STATEFUL[0], "my_wrappers.Peak", "my_wrappers.Lagged"], "true", 2, "ppo"))
@example(([f"my_wrappers.{name}" for name in ("Windowed", "Change", "Ramp")], "false", 1, "ppo"))
@example((["my_wrappers.Projected", "my_wrappers.EachEpisode"], "false", 1, "sac"))
@pytest.mark.slow
def test_any_stack_acts_the_same_in_python(tmp_path_factory, stack):
    folder = tmp_path_factory.mktemp("run")
    assert_same_everywhere(folder, train(folder, *stack))


@pytest.mark.slow
@settings(max_examples=5, phases=UNSHRUNK)
@given(stacks(IN_ONNX))
@example(([NORMALIZE, "my_wrappers.Features", RESCALE, "my_wrappers.Welford"], "true", 2, "sac"))
def test_any_stack_acts_the_same_in_onnx_too(tmp_path_factory, stack):
    folder = tmp_path_factory.mktemp("run")
    assert_same_everywhere(folder, train(folder, *stack), onnx=True)


@pytest.mark.slow
def test_whole_actions_are_rounded_everywhere(tmp_path):
    model = train(tmp_path, [], "true", 1, "sac", "env.kwargs={whole:true,limit:30}")
    assert_same_everywhere(tmp_path, model, onnx=True, whole=True, limit=30)
    taken = model.env.unwrapped.envs[0].unwrapped
    model.env.step(np.float32([[0.6, -1.4]]))
    assert model.env.get_original_reward() == (1 - 2) * taken.age


def test_wrappers_that_change_anything_need_a_choice_and_others_do_not(tmp_path):
    train(tmp_path, ["my_wrappers.Shaped", "my_wrappers.Halved"])
    for ask in (Run(tmp_path).policy, lambda: exported(tmp_path)):
        with pytest.raises(BerthError, match=r"under Halved, which.*wrappers=inside"):
            ask()
    with pytest.raises(BerthError, match="expected inside or outside"):
        Run(tmp_path).policy(wrappers=True)
    batch = np.float32([[1, 2, 3], [4, 5, 6]])
    bare, whole = (Run(tmp_path).policy(wrappers=where) for where in ("outside", "inside"))
    halved = bare.predict(batch, deterministic=True)[0][:, ::-1] / 2
    np.testing.assert_allclose(whole.predict(batch, deterministic=True)[0], halved)
    train(tmp_path, ["my_wrappers.Shaped", f"{STOCK}RecordEpisodeStatistics"])
    assert Run(tmp_path).policy().predict(batch)[0].shape == (2, 2)


@pytest.mark.parametrize(
    ("wrapper", "observations", "actions"),
    [
        (my_wrappers.Shaped, False, False),
        (gym.wrappers.ClipReward, False, False),
        (my_wrappers.Blinded, True, False),
        (my_wrappers.Rewarded, True, False),
        (my_wrappers.Lagged, False, True),
        (gym.wrappers.MaxAndSkipObservation, True, True),
        (my_wrappers.VecCentred, True, False),
    ],
)
def test_a_wrappers_source_tells_what_it_may_change(wrapper, observations, actions):
    assert effect_of(wrapper) == Effect(observations, actions)


@pytest.mark.parametrize(
    ("wrapper", "ask", "message"),
    [
        ("my_wrappers.Peeking", "policy", "Peeking .* reads age from the env"),
        ("my_wrappers.Rewarded", "policy", "Rewarded .* reads rewards"),
        ("my_wrappers.Glitch", "policy", "Glitch .* draws random numbers"),
        (f"{{{STOCK}MaxAndSkipObservation:{{skip:2}}}}", "policy", "MaxAndSkip.* one step"),
        ("my_wrappers.Folded", "export", "Folded .* branches on values"),
        ("my_wrappers.Smoothed", "export", "Smoothed .* keeps state"),
    ],
)
def test_a_wrapper_that_cannot_go_inside_is_named(tmp_path, wrapper, ask, message):
    train(tmp_path, ["my_wrappers.Halved", wrapper, NORMALIZE])
    asks = {"policy": Run(tmp_path).policy, "export": lambda wrappers: exported(tmp_path, wrappers)}
    with pytest.raises(BerthError, match=message):
        asks[ask](wrappers="inside")


def test_only_what_a_wrapper_learns_is_frozen(tmp_path):
    train(tmp_path, ["my_wrappers.Smoothed", "my_wrappers.Welford"])
    env = Run(tmp_path).make_env()
    centre, first = env.centre.copy(), env.reset(seed=0)[0]
    assert centre[0] > 10
    assert (env.step(np.zeros(2, np.float32))[0] != first).all()
    np.testing.assert_array_equal(env.centre, centre)
    statistics = Run(tmp_path).policy(wrappers="outside").interface.statistics
    assert [each["frozen"] for each in statistics.values()] == [[], ["centre", "seen"]]


def test_an_object_that_a_stock_wrapper_calls_may_learn_too(tmp_path):
    model = train(tmp_path, ["my_wrappers.centred"])
    [trained], env = model.env.get_attr("func"), Run(tmp_path).make_env()
    env.reset()
    np.testing.assert_array_equal(env.func.centre, trained.centre)


def test_the_moments_of_all_training_envs_are_pooled(tmp_path):
    model = train(tmp_path, [NORMALIZE], "false", 1, "ppo", "vecenv.n_envs=2")
    each = model.env.get_attr("obs_rms")
    frozen = Run(tmp_path).make_env().obs_rms
    np.testing.assert_allclose(frozen.mean, (each[0].mean + each[1].mean) / 2, rtol=1e-5)
    spread = ((each[0].mean - each[1].mean) / 2) ** 2
    np.testing.assert_allclose(frozen.var, (each[0].var + each[1].var) / 2 + spread, rtol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        "env=my_wrappers:normalised_arm vecenv=dummy",
        "env=my_wrappers:normalised_arms vecenv=native",
        f"env=my_wrappers:arms vecenv=native env.wrappers=[{STOCK}vector.NormalizeObservation]",
        "env=my_wrappers:Arm vecenv=dummy vecenv.wrappers=[my_wrappers.VecCentred]",
        "env=my_wrappers:Arm vecenv=dummy vecenv.wrappers=[my_wrappers.VecScaled]",
    ],
)
def test_statistics_are_kept_wherever_their_wrapper_lies(tmp_path, overrides):
    saved_run(tmp_path, *overrides.split(), *ALGOS["ppo"], "vecenv.n_envs=2", steps=128)
    env = Run(tmp_path).make_env()
    first = env.reset(seed=1)[0]
    assert 0.01 < abs(first[0]) < 10  # the env's own is about 20, and a fresh wrapper's about 0
    for _ in range(4):
        env.step(np.ones(2, np.float32))
    np.testing.assert_array_equal(env.reset(seed=1)[0], first)
    with pytest.raises(BerthError, match="wrappers=outside"):
        Run(tmp_path).policy()
    with pytest.raises(BerthError, match=r"(NormalizeObservation|Vec\w+) cannot go inside"):
        Run(tmp_path).policy(wrappers="inside")


def test_the_commands_keep_statistics_from_workers_to_the_graph(berth):
    task = ("env=my_wrappers:Arm", f"env.wrappers=[{NORMALIZE},my_wrappers.Welford,{RESCALE}]")
    berth.train(*task, "eval.background=true", "algo.learning_rate=0.03")
    score = json.loads(berth("evaluate", "--json", "run", "seed=0").stdout)
    assert score["mean_return"] == berth.read("run.json")["eval_return"]
    assert "wrappers=outside" in berth("export", "run", code=2).stderr
    assert "Welford, RescaleAction inside" in berth("export", "run", "wrappers=inside").stdout
    act = with_graph((berth.out / "policy.onnx").read_bytes())
    returns = [episode(my_wrappers.Arm(), act, seed) for seed in score["seeds"]]
    np.testing.assert_allclose(returns, score["returns"], rtol=1e-3)
    # The file alone carries all of it, and so does a run that starts from it.
    (berth.cwd / "alone.zip").write_bytes((berth.out / "model.zip").read_bytes())
    alone = berth("evaluate", "--json", "alone.zip", task[0], "seed=0", "eval.episodes=2").stdout
    assert json.loads(alone)["returns"] == pytest.approx(score["returns"])
    berth.out = berth.cwd / "second"
    assert "was trained under" in berth.train(task[0], "init_from=alone.zip", code=2).stderr
    berth.train(*task, "init_from=alone.zip", "vecenv=dummy")
    assert Run(berth.out).make_env().get_wrapper_attr("seen") > 70
