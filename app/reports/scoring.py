"""What a report ranks runs by, and how it draws their curves."""

from dataclasses import dataclass

from ..metric_names import EVAL_RETURN, TRAIN_RETURN

STEPS, SECONDS, VALUES = range(3)  # the rows of a run's curve
AXES = {STEPS: "timesteps", SECONDS: "wall time"}
SUCCESS_RATES = ("eval/success_rate", "rollout/success_rate")
_NAMES = {
    EVAL_RETURN: "Evaluation return",
    TRAIN_RETURN: "Training return",
    SUCCESS_RATES[0]: "Success rate",
    SUCCESS_RATES[1]: "Training success rate",
}


@dataclass(frozen=True)
class Scoring:
    """Which of a run's numbers is its score."""

    asked: str | None = None  # the metric; None is the evaluation's return, or else training's
    which: str = "last"  # "last", "best", or "unseen" for what `berth evaluate` kept
    lower_is_better: bool = False
    axis: int = STEPS

    @property
    def metric(self) -> str:
        """The key of the metric."""
        return self.asked or EVAL_RETURN

    @property
    def sign(self) -> int:
        """What a score is multiplied by, for more to be better."""
        return -1 if self.lower_is_better else 1

    @property
    def drawn(self) -> list[str]:
        """The metrics whose curves are read."""
        return list(dict.fromkeys([self.metric, *_NAMES]))


def metric_name(key: str) -> str:
    """Return what a figure calls a metric."""
    return _NAMES.get(key, key)
