"""What SB3's logger is given reaches the trackers, and nothing that it is given does harm."""

import io
import json

import numpy as np
import PIL.Image
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Image, Video
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard.summary import image as stock_image

from berth.errors import RequestError
from berth.sb3.build import build_callbacks
from berth.tracking.wandb import needing_wandb
from berth.training.logger import as_media
from tests.making import config
from tests.running import metrics
from tests.tracking.wandb_log import of_kind

LEFT_OUT = ("object", "empty", "nan", "words", "ragged", "complex", "huge", "image")


def assert_no_harm(berth, stderr):
    for name in LEFT_OUT:
        assert stderr.count(f"odd/{name} cannot be logged") == 1
    assert "failed" not in stderr
    first, *_, evaluation = rows = metrics(berth.out)
    expected = {"timesteps": 32, "user/timesteps": -1, "7": 8, "user/": 9, "odd/fraction": 0.25}
    expected |= {"odd/flag": 1, "odd/inf": None, "user/eval/mean_reward": 1e6}
    expected |= {"my/scalar": 1.5, "hidden/number": 1, "not/wandb": 2}
    assert expected.items() <= first.items()
    assert "not/json" not in first
    assert [(r["timesteps"], r["my/step"]) for r in rows if "my/step" in r] == [(32, 32), (64, 64)]
    assert [row for row in rows if "eval/mean_reward" in row] == [evaluation]


def test_tensorboard_gets_every_kind_of_value(berth):
    callbacks = "callbacks=[my_logging.Odd,my_logging.Rich,my_logging.Direct]"
    result = berth.train("tracker=tensorboard", callbacks)
    assert_no_harm(berth, result.stderr)
    folder = berth.out / "tensorboard"
    assert f"logging to {folder} {folder}" in result.stdout
    events = EventAccumulator(str(folder)).Reload()
    [score] = events.Scalars("eval/mean_reward")
    assert (score.step, score.value) == (64, metrics(berth.out)[-1]["eval/mean_reward"])
    assert [event.step for event in events.Scalars("direct")] == list(range(2, 65, 2))
    assert events.Tensors("my/text/text_summary")[0].tensor_proto.string_val == [b"hello"]
    [histogram] = events.Histograms("my/histogram")
    assert (histogram.step, histogram.histogram_value.sum) == (32, 4950)
    image, figure, video = (
        PIL.Image.open(io.BytesIO(events.Images(f"my/{name}")[0].encoded_image_string))
        for name in ("image", "figure", "video")
    )
    assert (image.size, image.getpixel((0, 0))) == ((6, 8), (200, 200, 200))
    assert (figure.size, video.n_frames) == ((100, 50), 4)
    assert b"width" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert {"not/wandb", "not/json"} <= set(events.Tags()["scalars"])
    assert "hidden/" not in str(events.Tags())
    assert "time/total_timesteps" not in events.Tags()["scalars"]
    assert PPO.load(berth.out / "model.zip").tensorboard_log is None


def test_wandb_gets_every_kind_of_value_and_its_own_callback_works(berth):
    own = "{wandb.integration.sb3.WandbCallback:{gradient_save_freq:1,model_save_path:kept}}"
    result = berth.train("tracker=wandb", f"callbacks=[my_logging.Odd,my_logging.Rich,{own}]")
    assert_no_harm(berth, result.stderr)
    assert f"logging to {berth.out / 'logs'} None" in result.stdout
    assert (berth.out / "logs").is_dir()
    logged = {
        tuple(item.nested_key): json.loads(item.value_json)
        for row in of_kind(berth.out, "history")
        for item in row.item
    }
    assert (logged["my/text",], logged["my/scalar",], logged["not/json",]) == ("hello", 1.5, 3)
    assert sum(logged["my/histogram", "values"]) == 100
    assert (logged["my/image", "width"], logged["my/figure", "width"]) == (6, 100)
    [files] = berth.out.glob("wandb/offline-run-*/files")
    assert PIL.Image.open(files / logged["my/video", "path"]).n_frames == 4
    assert logged["time/total_timesteps",] == 64
    assert not [key for key in logged if key[0].startswith(("hidden/", "not/wandb"))]
    updates = {item.key: item.value_json for c in of_kind(berth.out, "config") for item in c.update}
    assert json.loads(updates["hparams"]) == {"width": 7, "kind": "a"}
    assert any(logged["gradients/action_net.weight", "bins"])
    assert any(logged["parameters/action_net.weight", "bins"])
    assert PPO.load(files / "model.zip").num_timesteps == 64


def test_wandbs_callback_asks_for_its_tracker():
    settings = config("callbacks=[wandb.integration.sb3.WandbCallback]")
    with pytest.raises(RequestError, match="Add tracker=wandb"), needing_wandb(settings.tracker):
        build_callbacks(settings)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 5), "HW"),
        ((4, 5), "WH"),
        ((3, 4, 5), "CHW"),
        ((4, 5, 1), "hwc"),
        ((9, 3, 4, 5), "NCHW"),
    ],
)
def test_an_image_is_read_as_under_stock_sb3(shape, axes):
    pixels = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    stock = stock_image("x", pixels, dataformats=axes).value[0].image.encoded_image_string
    assert np.array_equal(as_media(Image(pixels, axes)).pixels, PIL.Image.open(io.BytesIO(stock)))


def test_a_batch_of_videos_plays_side_by_side():
    frames = np.zeros((2, 3, 1, 4, 5), np.uint8)
    frames[1] = np.array([50, 100, 150]).reshape(3, 1, 1, 1)
    gif = PIL.Image.open(io.BytesIO(as_media(Video(frames, fps=10)).gif))
    gif.seek(2)
    assert (gif.size, gif.info["duration"]) == ((10, 4), 100)
    assert [gif.convert("L").getpixel((x, 0)) for x in (0, 9)] == [0, 150]
