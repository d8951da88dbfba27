"""Load one of a run's policies: the last, the best, or a checkpoint's."""

from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from app.algorithms.build import algorithm_class
from app.algorithms.device import use_device
from app.algorithms.saving import MODEL, NORMALIZER, load_policy
from app.config.schema import Config
from app.devices.plan import ProcessPlan
from app.errors import RequestError, describe
from app.runs.archive import read_archive
from app.runs.checkpoints import Checkpoints


def load_saved(
    run: Path, which: str, config: Config, process: ProcessPlan
) -> tuple[BasePolicy, VecNormalize | None]:
    checkpoints = {str(int(path.stem)): path for path in Checkpoints(run).files()}
    folders = {"last": run, "best": run / "best"} | dict.fromkeys(checkpoints, run)
    folders = {name: folder for name, folder in folders.items() if (folder / MODEL).exists()}
    which = str(int(which)) if which.isdecimal() else which
    if which not in folders:
        remedy = f"Choose model= from {', '.join(folders)}" if folders else "Let it train further"
        raise RequestError(f"{run} has saved no policy called {which}. {remedy}.")
    algorithm, device = algorithm_class(config), use_device(process)
    try:
        names = (MODEL, NORMALIZER) if config.env.normalize else (MODEL,)
        files = {name: (folders[which] / name).read_bytes() for name in names}
        policy, normalizer = load_policy(algorithm, files, device)
        if which in checkpoints:
            _rewind(policy, normalizer, read_archive(checkpoints[which])["model"])
    except Exception as error:
        raise RequestError(
            f"The {which} policy of {run} cannot be loaded ({describe(error)}). Run this where "
            "your own modules can be imported, or choose another with model=."
        ) from None
    return policy, normalizer


def _rewind(policy: BasePolicy, normalizer: VecNormalize | None, state: dict[str, Any]) -> None:
    weights = state["parameters"]["policy"]
    policy.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    if normalizer is not None and normalizer.norm_obs:
        ours = normalizer.obs_rms
        _, *saved = (part for part in state["wrappers"] if "mean" in part)  # the returns' is first
        for moments, part in zip(
            ours.values() if isinstance(ours, dict) else [ours], saved, strict=True
        ):
            vars(moments).update(part)
