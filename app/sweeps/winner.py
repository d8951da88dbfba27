"""best.yaml: the experiment file that trains a search's or a population's winner again."""

from pathlib import Path

from omegaconf import OmegaConf

from ..config.fields import Mark
from ..config.schema import Config, Values, escaped
from ..config.variables import map_texts
from ..metric_names import EVAL_RETURN
from ..stored.atomic import atomic_files

WINNER = "best.yaml"


def write_winner(sweep: Path, values: Values, comment: str) -> None:
    """Write a run's values as an experiment file."""
    personal = Config.keys_with(Mark.PERSONAL)
    kept = {key: value for key, value in values.items() if key not in personal}
    # OmegaConf's writer quotes the text that its reader would take for a number.
    text = OmegaConf.to_yaml({"preset": "none", **map_texts(kept, escaped)})
    with atomic_files(sweep / WINNER) as [file]:
        file.write(f"# {' '.join(comment.splitlines())}\n{text}".encode())


def described_score(metric: str, value: float) -> str:
    """Word a score, as in "a return of 500"."""
    return f"{'a return' if metric == EVAL_RETURN else metric} of {value:.6g}"
