from tests.running import metrics


def choices(berth):
    return {key: choice["value"] for key, choice in berth.read("plan.json")["choices"].items()}


def test_both_engines_log_the_same_metrics(berth):
    berth.train()
    assert (choices(berth)["engine"], choices(berth)["backend"]) == ("fast", "native")
    fast, berth.out = metrics(berth.out), berth.cwd / "stock"
    berth.train("engine=sb3")
    assert choices(berth)["engine"] == "sb3"
    assert list(map(set, fast)) == list(map(set, metrics(berth.out)))


def test_the_table_says_why_nothing_is_recorded(berth):
    assert "the optimiser is SGD" in berth.train("policy.optimizer_class=SGD").stdout
    assert (choices(berth)["backend"], berth.read("plan.json")["engine_changes"]) == ("eager", [])


def test_compiling_without_a_compiler_falls_back_with_a_notice(berth):
    berth.start_afresh()
    berth.env |= {"CXX": "/nonexistent/c++", "TORCHINDUCTOR_CACHE_DIR": str(berth.cwd / "cache")}
    assert "failed its check" in berth.train("engine.backend=compile").stderr
    assert (choices(berth)["engine"], choices(berth)["backend"]) == ("fast", "eager")


def test_a_change_under_the_engine_is_said_once_and_recorded(berth):
    (berth.cwd / "meddling.py").write_text(
        "from stable_baselines3.common.callbacks import BaseCallback\n"
        "class Meddle(BaseCallback):\n"
        "    def _on_step(self):\n"
        "        policy = self.model.policy\n"
        "        if self.n_calls in (3, 5):\n"
        "            policy.load_from_vector(policy.parameters_to_vector())\n"
        "        if self.n_calls == 20:\n"
        "            policy.value_net.register_forward_hook(lambda *_: print(end=''))\n"
        "        return True\n"
    )
    said = berth.train("callbacks=[meddling.Meddle]")
    assert (said.stdout.count("memory was replaced"), said.stderr.count("falls back")) == (1, 1)
    changes = berth.read("plan.json")["engine_changes"]
    assert [(c["timesteps"], c["outcome"]) for c in changes] == [
        (6, "adopted"),
        (40, "adopted"),
        (40, "eager"),
    ]
    assert choices(berth)["backend"] == "eager"


def test_when_torch_cannot_use_the_card_auto_trains_as_it_would_on_the_cpu(berth):
    berth.on_node(gpus=1, old=[0], compute=True)
    task = ("algo=sac", "env=Pendulum-v1", "total_timesteps=110", "eval.every=0")
    assert "no kernel image" in berth(*task, "hydra.run.dir=run").stderr
    [learner] = berth.read("plan.json")["processes"]
    assert (learner["planned"]["device"], choices(berth)["backend"]) == ("cpu", "native")
    assert learner["observed"]["threads"] == learner["planned"]["threads"] == 1


def test_an_engine_that_disagrees_with_sb3_is_replaced_by_it(berth):
    (berth.cwd / "broken.py").write_text(
        "import my_envs\n"
        "from berth.learn import ppo\n"
        "import berth.sb3.startup_check as check\n"
        "ppo.total_loss = lambda hyper, policy, value, entropy: policy - value\n"
        "check.needs_check = lambda backend, device: True  # as on a GPU\n"
    )
    assert "stock SB3 trains" in berth.train("env=broken:Shapes-v0", "vecenv=dummy").stderr
    assert choices(berth)["engine"] == "sb3"
