"""All that a process needs to make its share of a run's envs."""

from dataclasses import dataclass

from app.config.schema import EnvConfig


@dataclass(frozen=True)
class Recipe:
    env: EnvConfig
    seed: int
    replay_steps: int = 0
    vecenv: str = "dummy"
    threads: int = 1  # EnvPool's
    masks: bool = False  # whether each step reports the actions that are allowed next
    purpose: str = "training"  # or "periodic evaluation", or "evaluation" of a saved policy
