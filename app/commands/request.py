"""Check a composed config as far as that can be done without torch or user code."""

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
    config = checked_config(plain(composed))
    check_env_id(config.env.id)
    for name, _ in config.env.wrappers:
        check_findable(name.replace(":", "."), "env.wrappers")
    check_tracker(config.tracker)
    return config
