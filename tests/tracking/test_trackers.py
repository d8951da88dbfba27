import json
import socket

import pytest
import wandb

from berth.stored.folder import RunFolder, RunRecord
from berth.tracking.wandb import WeightsAndBiases
from tests.making import cards, config
from tests.running import metrics
from tests.simgpu import card
from tests.tracking.wandb_log import of_kind


def test_wandb_gets_the_config_the_plan_and_every_row(berth):
    berth.on_node()
    named = ("tracker.project=p", "tracker.entity=e", "tracker.group=g", "tracker.tags=[a,b]")
    berth.train("tracker=wandb", *named, "device=2", "device.learner=cpu", "name=n", "tags=c")
    [run] = of_kind(berth.out, "run")
    assert (run.project, run.entity, run.run_group, run.display_name) == ("p", "e", "g", "n")
    assert list(run.tags) == ["a", "b", "c"]
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert config["algo"]["n_steps"] == 16
    assert config["plan"]["processes"][1]["observed"]["mask"] == card(2)
    rows = [
        {"/".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in of_kind(berth.out, "history")
    ]
    assert [row["timesteps"] for row in rows] == [row["timesteps"] for row in metrics(berth.out)]
    assert "timesteps" in [metric.step_metric for metric in of_kind(berth.out, "metric")]
    assert of_kind(berth.out, "exit")[0].exit_code == 0


@pytest.mark.parametrize(("gpus", "expected"), [(cards()[2:3], [2]), ([], [-1])])
def test_wandb_watches_only_this_runs_gpu(tmp_path, gpus, expected):
    tracker = WeightsAndBiases(config("tracker=wandb"), {}, gpus, RunFolder(tmp_path, RunRecord()))
    watched = wandb.run.settings.x_stats_gpu_device_ids
    tracker.close("finished")
    assert list(watched) == expected


def online_at_a_dead_port(berth):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        berth.env["WANDB_BASE_URL"] = f"http://127.0.0.1:{unused.getsockname()[1]}"
    berth.env["WANDB_INIT_TIMEOUT"] = "2"
    return berth.train("tracker=wandb", "tracker.mode=online").stderr


def test_wandb_without_a_key_goes_offline(berth):
    assert "has no API key" in online_at_a_dead_port(berth)
    assert of_kind(berth.out, "history")


def test_wandb_without_a_network_goes_offline(berth):
    berth.env["WANDB_API_KEY"] = "0" * 40
    assert "cannot be reached" in online_at_a_dead_port(berth)
    assert of_kind(berth.out, "history")


def test_a_trackers_failure_never_stops_training(berth):
    berth.out.mkdir()
    (berth.out / "tensorboard").write_text("a file where its folder should be")
    assert "TensorBoard failed" in berth.train("tracker=tensorboard").stderr
    assert berth.read("run.json")["status"] == "finished"
