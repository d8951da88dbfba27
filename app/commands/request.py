"""Check a composed config as far as that can be done without torch or user code."""

from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from app.config.compose import plain
from app.config.dotted import check_findable
from app.config.rules import checked_config
from app.config.schema import Config
from app.envs.catalog import check_env_id
from app.tracking.tracker import check_tracker


def check_request(composed: DictConfig) -> Config:
    HydraConfig.instance().set_config(composed)  # for ${hydra:...}
    return check_values(plain(composed))


def check_values(values: dict[str, Any]) -> Config:
    config = checked_config(values)
    check_env_id(config.env.id)
    for name, _ in config.env.wrappers:
        check_findable(name.replace(":", "."), "env.wrappers")
    check_tracker(config.tracker)
    return config
