"""A Hydra application whose jobs only note when they ran."""

import time
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None)
def main(_: object) -> None:
    Path(HydraConfig.get().runtime.output_dir, "stamp.json").write_text(str(time.time()))


if __name__ == "__main__":
    main()
