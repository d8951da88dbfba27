"""The values that a run would have had, had its user chosen only the preset, algorithm and env."""

import functools
import os
from pathlib import Path
from typing import Any

from ..config.presets import default_values, tuned_values
from ..config.schema import laid_over
from ..config.spelling import Settings, defining, flat
from ..config.suites import is_task
from ..errors import RequestError


@functools.lru_cache(1024)
def preset_values(preset: str, algo: str, env: str, ran_in: str) -> Settings | None:
    """Return those that define an experiment, or None if the preset cannot be looked up."""
    values: Any = {}
    if preset == "tuned" and not is_task(env):
        values = tuned_values(algo, env)
    elif preset not in ("none", "None"):
        from ..config.zoo import read_preset  # slow to import, and seldom needed

        places = (Path(folder, Path(preset).expanduser()) for folder in (ran_in, ""))
        try:
            values = read_preset(next(filter(os.path.isfile, places)), algo, env)[0]
        except (StopIteration, RequestError):
            return None
    return defining(dict(flat(laid_over(default_values(algo), values))))
