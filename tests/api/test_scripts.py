"""Whole scripts, on the simulated node: where they and their workers run, and what they leave."""

import json
import textwrap

from jupyter_client import KernelManager

from tests.running import SHORT, assert_all_end, finish, read_until, wait_until
from tests.simgpu import card


def start(berth, script):
    (berth.cwd / "script.py").write_text(textwrap.dedent(script))
    return berth.start(program=["script.py"])


def test_sb3s_report_2116_is_met_by_one_changed_import(berth):
    node = berth.on_node(mixed=True, compute=True)
    script = """
        import logging, os, signal
        import gymnasium as gym, my_envs, torch
        from stable_baselines3.common.env_util import make_vec_env

        def surroundings():
            root = logging.getLogger()
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
            return handlers, root.handlers[:], root.level, torch.get_num_threads(), os.listdir()

        class Mine(my_envs.Simulator):
            def kind(self, other):
                return type(self), other

        torch.optim.Adam([torch.zeros(1)])  # torch sets its own logging up
        before = surroundings()
        from berth import PPO, SubprocVecEnv

        gym.register("Mine-v0", "__main__:Mine")
        torch.cuda.set_device(3)
        envs = make_vec_env("Mine-v0", 2, vec_env_cls=SubprocVecEnv)
        assert envs.env_method("kind", Mine) == [(Mine, Mine)] * 2
        model = PPO("MlpPolicy", envs, n_steps=8, batch_size=8, device="cuda:3").learn(16)
        assert model.fast_engine.backend and not model.fast_engine.changes
        assert surroundings() == before
        print("trained", flush=True)
        signal.pause()
    """
    process = start(berth, script)
    read_until(process, "trained")
    [(where, pids)] = node.contexts().items()
    assert where == card(0)  # CUDA counts the slow card last
    assert len(pids - {process.pid}) >= 1
    process.kill()
    assert_all_end(pids)


def test_use_device_places_the_script_and_what_it_starts_under_one_lease(berth):
    node = berth.on_node(compute=True)
    script = f"""
        import sys, berth
        assert not {{"torch", "hydra", "numpy"}} & set(sys.modules)
        assert berth.use_device("cuda:3") == berth.use_device(3) == "cuda:0"
        import my_envs, pytest

        envs = berth.SubprocVecEnv([my_envs.Simulator])
        model = berth.A2C("MlpPolicy", envs, device="cuda:3").learn(10)
        model.save("model")
        assert str(berth.A2C.load("model", device="cuda:3").device) == "cuda:0"
        with pytest.raises(berth.BerthError, match="has placed this process on GPU 3"):
            berth.A2C("MlpPolicy", envs, device="cuda:1")
        with pytest.raises(berth.BerthError, match="too late"):
            berth.use_device("cuda:1")
        task = *{SHORT}, "env=my_envs:Simulator-v0", "device.learner=cpu", "eval.every=0"
        jobs = berth.sweep(*task, "device=cuda,cuda:3")
        assert [job.status for job in jobs] == ["finished"] * 2
        print("placed", flush=True)
        import signal; signal.pause()
    """
    read_until(process := start(berth, script), "placed")
    assert set(node.contexts()) == {card(3)}
    holders = [[h["pid"] for h in gpu["holders"]] for gpu in berth.status()["gpus"]]
    assert holders == [[], [], [], [process.pid]]


def test_workers_get_a_device_of_their_own_and_give_it_back(berth):
    node = berth.on_node(gpus=2, busy=[0])
    script = """
        import berth, my_envs, numpy as np, pytest
        from berth.devices.leases import read_holders

        berth.use_device("cpu")
        for _ in range(2):  # the second would wait for ever if the first kept its lease
            envs = berth.SubprocVecEnv([my_envs.Simulator] * 2, device="cuda")
            assert len(read_holders()) == 1
            envs.close()
        hidden = berth.SubprocVecEnv([my_envs.Telltale])
        with pytest.raises(berth.BerthError, match="no such GPU"):
            berth.SubprocVecEnv([my_envs.Telltale], device=5)
    """
    finish(start(berth, script))
    assert set(node.contexts()) == {card(1)}
    assert [seen["mask"] for seen in berth.seen().values()] == [""]


def test_a_worker_on_another_card_is_an_error(berth):
    berth.on_node()
    script = f"""
        import berth, my_envs, numpy as np
        envs = berth.SubprocVecEnv([lambda: my_envs.Simulator("{card(2)}")], device=1)
        envs.reset(), envs.step(np.zeros(1, int))
    """
    assert "opened a CUDA context on GPU 2" in finish(start(berth, script), 1).stderr


def test_train_and_sweep_raise_what_the_command_line_says(berth):
    script = f"""
        import berth, json

        def refusal(function, *overrides):
            try:
                function(*overrides)
            except berth.BerthError as error:
                return str(error)

        faulty = (*{SHORT}, "env=my_envs:Faulty-v0", "env.kwargs.fault=raise", "eval.every=0")
        jobs = berth.sweep(*faulty, "env.kwargs.at=5,5000")
        print(json.dumps([
            refusal(berth.train, "algo.gama=1"),
            refusal(berth.sweep, "seed=1,x"),
            refusal(berth.train, "-m", "seed=1,2"),
            refusal(berth.train, "env=__main__:Mine"),
            refusal(berth.train, *faulty),
            refusal(berth.Run, jobs[0].path.parent),
            [(job.status, job.config.env.kwargs.at, len(job.metrics()) > 0) for job in jobs],
        ]))
    """
    *messages, jobs = json.loads(finish(start(berth, script)).stdout.splitlines()[-1])
    assert f"error: {messages[0]}\n" == berth("algo.gama=1", code=2).stderr
    expected = ("Job 1", "berth.sweep", "Move it to a module", "Env 0 failed in step", "is a sweep")
    for message, words in zip(messages[1:], expected, strict=True):
        assert words in message
    assert jobs == [["failed", 5, False], ["finished", 5000, True]]


def test_a_run_saves_when_its_script_is_killed(berth):
    script = f"""
        import berth
        berth.train(*{SHORT}, "total_timesteps=1e9", "eval.every=64", "hydra.run.dir=run")
    """
    read_until(process := start(berth, script), "evaluation return")
    process.kill()
    wait_until(lambda: berth.read("run.json")["status"] == "stopped")
    assert berth.read("run.json")["saved_timesteps"] >= 64


def test_in_a_notebook(berth):
    manager = KernelManager(transport="ipc", ip=str(berth.cwd.parent / "kernel"))
    manager.start_kernel(cwd=berth.cwd, env=berth.env)
    client = manager.client()
    client.start_channels()

    def cell(code, interrupt_at=None):
        shown = []

        def show(message):
            shown.append(message["content"].get("text", ""))
            if interrupt_at and interrupt_at in shown[-1] and shown.count(None) == 0:
                manager.interrupt_kernel()
                shown.insert(0, None)

        reply = client.execute_interactive(textwrap.dedent(code), output_hook=show, timeout=200)
        return reply["content"].get("ename"), "".join(filter(None, shown))

    try:
        client.wait_for_ready(120)
        long = f"*{SHORT}, 'total_timesteps=1e9', 'eval.every=64', 'hydra.run.dir=run'"
        error, shown = cell(f"import berth; berth.train({long})", "evaluation return")
        assert (error, berth.read("run.json")["status"]) == ("KeyboardInterrupt", "stopped")
        assert "berth resume" in shown
        own = """
            from gymnasium.envs.classic_control import CartPoleEnv
            class Mine(CartPoleEnv):
                secret = 42
            envs = berth.SubprocVecEnv([Mine, lambda: Mine()])
            actions, _ = berth.Run("run").policy().predict(envs.reset())
            print(envs.get_attr("secret"), actions.shape)
        """
        assert cell(own) == (None, "[42, 42] (2,)\n")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
