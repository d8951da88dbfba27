"""The config that Hydra left in a run's folder, for a run that has lost Berth's own copy."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config.run_folder import RUN_FOLDER
from app.errors import RequestError, describe

_HYDRAS_KEYS = {"runtime.output_dir": RUN_FOLDER}


def read_hydras_copy(run: Path) -> dict[str, Any] | None:
    """Without its callbacks, which often refer to Hydra's own keys and only serve training."""
    path = run / ".hydra/config.yaml"
    if not path.is_file():
        return None
    try:
        config = OmegaConf.load(path)
        if not isinstance(config, DictConfig):
            raise ValueError("it is not a mapping")
        config.callbacks = []
        OmegaConf.register_new_resolver("hydra", _HYDRAS_KEYS.__getitem__, replace=True)
        values: Any = OmegaConf.to_container(config, resolve=True)
    except (OmegaConfBaseException, ValueError, yaml.YAMLError) as error:
        raise RequestError(
            f"{run} has no config.json, and {path} cannot stand in for it "
            f"({describe(error).splitlines()[0]}). Write plain values into that file."
        ) from None
    return dict(values)
