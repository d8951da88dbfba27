"""Check a composed config as far as that can be done without torch or user code."""

import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from app.config.compose import plain
from app.config.dotted import check_findable
from app.config.rules import checked_config
from app.config.schema import Config
from app.envs.catalog import check_env_id
from app.errors import RequestError, check_extra
from app.runs.folder import read_record
from app.tracking.wandb_settings import check_settings


def check_request(composed: DictConfig) -> Config:
    HydraConfig.instance().set_config(composed)  # for ${hydra:...}
    config = check_values(plain(composed))
    if config.init_from and not Path(config.init_from).expanduser().is_file():
        raise RequestError(
            f"init_from={config.init_from}: there is no such file. Give a model.zip."
        )
    return config


def check_single(composed: DictConfig) -> None:
    """Hydra would ignore these without a word, and train on the login node."""
    for group, usual in (("hydra/launcher", ("gpu", "basic")), ("hydra/sweeper", ("basic",))):
        if (chosen := composed.hydra.runtime.choices[group]) not in usual:
            raise RequestError(f"{group}={chosen} takes effect only in a sweep. Add -m.")


def look_where_it_ran(run: Path) -> None:
    """For the user's own modules, if the current folder lacks them."""
    folder = read_record(run).get("working_dir")
    if isinstance(folder, str) and folder not in sys.path:
        sys.path.append(folder)


def check_values(values: dict[str, Any]) -> Config:
    config = checked_config(values)
    if config.algo.contrib:
        check_extra(f"algo={config.algo.name}", "contrib", "sb3_contrib")
    if config.vecenv.name == "envpool":
        if sys.version_info < (3, 11):  # where the extra installs nothing
            raise RequestError("vecenv=envpool needs Python 3.11 or later. Use vecenv=subproc.")
        check_extra("vecenv=envpool", "envpool")
    else:
        check_env_id(config.env.id)
    own: dict[str, list[str | None]] = {
        "env.wrappers": [name for name, _ in config.env.wrappers],
        "callbacks": [name for name, _ in config.callbacks],
        "algo.class": [config.algo.class_],
        "policy.class": [config.policy.class_],
    }
    for key, names in own.items():
        for name in filter(None, names):
            check_findable(name.replace(":", "."), key)
    if config.eval.video:
        check_extra("A video", "video", "imageio_ffmpeg")
    if config.tracker.name == "tensorboard":
        check_extra("tracker=tensorboard", "tensorboard")
    elif config.tracker.name == "wandb":
        check_settings(config.tracker)
    return config
