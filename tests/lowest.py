"""Print pip's constraints for the lowest version of each dependency that pyproject.toml accepts."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def lower_bounds():
    """By package. It reads the text, since it runs before anything is installed."""
    text = (ROOT / "pyproject.toml").read_text().partition("[project]")[2]
    return dict(re.findall(r'"([\w.-]+)>=([\d.]+)', text.partition("\ndev = [")[0]))


if __name__ == "__main__":
    for name, version in lower_bounds().items():
        print(f"{name}=={version}")
