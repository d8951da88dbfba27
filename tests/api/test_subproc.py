"""`berth.SubprocVecEnv` gives a script what SB3's would."""

import functools
import os
import random
import threading

import gymnasium as gym
import my_envs
import my_odd
import numpy as np
import pytest
from stable_baselines3.common import vec_env as sb3

import berth
from tests.running import assert_all_end


def test_its_results_are_sb3s_to_the_bit():
    def play(kind, make):
        envs = kind([make] * 3, "fork")
        envs.set_options({"low": -0.01})
        envs.action_space.seed(0)
        seen = [envs.seed(7), envs.reset(), list(envs.reset_infos)]
        for _ in range(30):
            *arrays, infos = envs.step(np.array([envs.action_space.sample() for _ in range(3)]))
            seen += [*arrays, list(infos), list(envs.reset_infos)]
        envs.set_attr("mark", 5, 1)
        seen += [envs.get_attr("mark", 1), envs.has_attr("mark"), hasattr(envs, "envs")]
        seen.append(envs.env_is_wrapped(gym.wrappers.TimeLimit))
        envs.close()
        return seen

    for make in (lambda: gym.make("CartPole-v1"), my_odd.Loose):
        with np.printoptions(precision=17):
            ours, theirs = play(berth.SubprocVecEnv, make), play(sb3.SubprocVecEnv, make)
            assert list(map(repr, ours)) == list(map(repr, theirs))


def test_envs_that_seed_the_global_generators_act_as_if_each_had_its_own_process():
    class Global(gym.ObservationWrapper):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                np.random.seed(seed)
                random.seed(seed)
            return super().reset(seed=seed)

        def observation(self, observation):
            return np.float32(observation + np.random.randn() + random.random())

    def play(envs):
        envs.seed(3)
        seen = [envs.reset(), *(envs.step(np.ones(3, int))[0] for _ in range(25))]
        envs.close()
        return seen

    makers = [lambda: Global(gym.make("CartPole-v1"))] * 3
    ours = play(berth.SubprocVecEnv(makers, workers=1))
    np.testing.assert_array_equal(ours, play(sb3.SubprocVecEnv(makers, "fork")))


def faulty(fault, **options):
    makers = [my_envs.Telltale, functools.partial(my_envs.Faulty, fault, at=1)]
    return berth.SubprocVecEnv(makers, **options)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)Env 1 failed in step.*my_envs\.py"),
        ("segfault", "While running env 1.*SIGSEGV"),
        ("hang", r"(?s)While running env 1.*did not answer in 0.5 s.*strike"),
    ],
)
def test_a_fault_is_named_and_no_worker_is_left(fault, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    envs = faulty(fault, step_timeout=0.5, workers=1)
    envs.reset()
    with pytest.raises(berth.BerthError, match=message):
        envs.step(np.zeros(2, int))
    envs.close()
    assert_all_end([int(path.stem[5:]) for path in tmp_path.glob("seen-*")])


def test_a_step_that_was_abandoned_does_not_answer_a_later_call():
    envs = berth.SubprocVecEnv([lambda: gym.make("CartPole-v1")] * 2)
    envs.seed(0)
    first = envs.reset()
    envs.step_async(np.zeros(2, int))
    envs.seed(0)
    assert (envs.reset() == first).all()
    pids = envs._apply(lambda _: os.getpid(), None)
    del envs
    assert_all_end(pids)


@pytest.mark.parametrize(
    ("env_fns", "options", "message"),
    [
        ([], {}, "at least one"),
        ([gym.Env()], {}, "takes functions"),
        ([functools.partial(print, threading.Lock())], {}, "cannot be sent"),
        ([gym.Env], {"workers": 0}, "workers=0"),
        ([gym.Env], {"device": "gpu3"}, "cuda:3"),
        ([lambda: 1 / 0], {}, "(?s)Env 0 failed while it was made.*ZeroDivisionError"),
    ],
)
def test_what_cannot_work_is_refused(env_fns, options, message):
    with pytest.raises(berth.BerthError, match=message):
        berth.SubprocVecEnv(env_fns, **options)


def test_only_the_standard_suites_share_a_process_unasked():
    class Own(gym.Wrapper):
        pass

    def processes(makers, **options):
        envs = berth.SubprocVecEnv(makers, **options)
        found = envs._apply(lambda env: (os.getpid(), isinstance(env, Own)), None)
        envs.reset()
        envs.close()
        return found

    count = len(os.sched_getaffinity(0)) + 1
    standard, own = lambda: gym.make("CartPole-v1"), lambda: Own(gym.make("CartPole-v1"))
    assert len(set(processes([standard] * count))) < count
    assert len(set(processes([own] * 2, workers=1))) == 1
    mixed = processes([standard, *[own] * count])
    assert [is_own for _, is_own in mixed] == [False, *[True] * count]
    assert len(set(mixed[1:])) == count


@pytest.mark.slow
def test_envs_that_share_a_worker_get_their_own_arguments_and_no_class_is_redefined():
    class Event:
        scale = 1

    class Noting(gym.Wrapper):
        def note(self, events):
            events.append(Event())
            return events

    envs = berth.SubprocVecEnv([lambda: Noting(gym.make("CartPole-v1"))] * 2, workers=1)
    Event.scale = 10
    answers = envs.env_method("note", [])
    envs.close()
    assert [[type(event) for event in events] for events in answers] == [[Event], [Event]]
    assert Event.scale == 10


def test_half_a_message_is_read_past_and_every_env_is_closed(tmp_path, monkeypatch):
    class Large(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"frame": bytes(300_000)}

        def close(self):
            if not (tmp_path / "hung").exists():
                (tmp_path / "hung").touch()
                threading.Event().wait()
            (tmp_path / "closed").touch()

    monkeypatch.setenv("BERTH_PATIENCE", "1")
    envs = berth.SubprocVecEnv([lambda: Large(gym.make("CartPole-v1"))] * 2, workers=1)
    envs.reset()
    envs.step_async(np.zeros(2, int))
    assert envs.pool._workers[0].channel.receive_bytes()  # as Ctrl-C would have left it
    assert envs.reset().shape == (2, 4)
    envs.step_async(np.zeros(2, int))  # whose answer fills the pipe
    envs.close()
    assert (tmp_path / "closed").exists()
