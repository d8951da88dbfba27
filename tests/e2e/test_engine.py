from tests.running import metrics


def choices(berth):
    return {key: choice["value"] for key, choice in berth.read("plan.json")["choices"].items()}


def test_both_engines_log_the_same_metrics(berth):
    berth.train()
    assert (choices(berth)["engine"], choices(berth)["backend"]) == ("fast", "tape")
    fast, berth.out = metrics(berth.out), berth.cwd / "stock"
    berth.train("engine=sb3")
    assert choices(berth)["engine"] == "sb3"
    assert list(map(set, fast)) == list(map(set, metrics(berth.out)))


def test_the_table_says_why_stock_sb3_trains(berth):
    assert "does not cover the optimiser SGD" in berth.train("policy.optimizer_class=SGD").stdout


def test_compiling_without_a_compiler_falls_back_with_a_notice(berth):
    berth.env |= {"CXX": "/nonexistent/c++", "TORCHINDUCTOR_CACHE_DIR": str(berth.cwd / "cache")}
    assert "failed its check" in berth.train("engine.backend=compile").stderr
    assert (choices(berth)["engine"], choices(berth)["backend"]) == ("fast", "eager")


def test_an_engine_that_disagrees_with_sb3_is_replaced_by_it(berth):
    (berth.cwd / "broken.py").write_text(
        "import my_envs\n"
        "from app.algorithms.fast.ppo import FastPPO\n"
        "import app.training.run as run\n"
        "FastPPO._total_loss = lambda self, policy, entropy, value: policy - value\n"
        "run.needs_check = lambda backend, device: True  # as on a GPU\n"
    )
    assert "stock SB3 trains" in berth.train("env=broken:Shapes-v0", "vecenv=dummy").stderr
    assert choices(berth)["engine"] == "sb3"
