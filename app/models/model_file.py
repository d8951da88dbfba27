"""What a model's file, and the RL Zoo folder beside it, say about the env that it needs."""

from dataclasses import dataclass, field
from pathlib import Path

from ..config.fields import call
from ..config.schema import Values
from ..config.zoo import read_saved_run
from ..errors import RequestError
from ..stored.sb3_file import algorithm_of, stored_interface
from .normalizers import NONE, find_normalizer, read_normalizer

WRAPPER_KEYS = ("env.wrappers", "vecenv.wrappers")


@dataclass(frozen=True)
class ModelFile:
    """A model that is given as a file. Nothing in it has been run."""

    path: Path
    algo: str
    settings: Values = field(default_factory=dict)  # by dotted key
    source: Path | None = None  # where the settings were read
    harmless: frozenset[str] = frozenset()  # its wrappers that change nothing that it sees or does
    normalised: bool | None = None  # what RL Zoo's config says
    carries_interface: bool = False

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        """Read a file, or raise an error that says what it is if it is no SB3 model."""
        algo = algorithm_of(path)
        if stored := stored_interface(path):
            layers = stored["wrappers"]
            harmless = (w["name"] for w in layers if not (w["observations"] or w["actions"]))
            settings = stored["settings"] | {"env.frame_stack": stored["frames"]}
            return cls(path, algo, settings, path, frozenset(harmless), carries_interface=True)
        if folder := _zoo_folder(path):
            settings, normalised = read_saved_run(folder, algo)
            return cls(path, algo, settings, folder, normalised=normalised)
        return cls(path, algo)

    def normalizer(self, asked: str | None) -> Path | None:
        """Return the file of its statistics, if it needs one. `asked` is `vecnormalize`."""
        if asked is not None and asked.lower() == NONE:
            return None
        if asked is not None:
            path = Path(asked).expanduser()
            if not path.is_file():
                raise RequestError(f"vecnormalize={asked}: there is no such file. Check the path.")
            read_normalizer(path)
            return path
        return None if self.carries_interface else find_normalizer(self.path, self.normalised)

    def needed_wrappers(self, key: str) -> list[str]:
        """Name the classes under one of `WRAPPER_KEYS` that may change what it sees or does."""
        names = (call(entry)[0] for entry in self.settings.get(key, ()))
        return [name for name in map(class_name, names) if name not in self.harmless]


def class_name(dotted: str) -> str:
    """Return the last part of a dotted name."""
    return dotted.replace(":", ".").rpartition(".")[2]


def _zoo_folder(model: Path) -> Path | None:
    """RL Zoo keeps a run's settings in a folder that is named after the env, as its model is."""
    folders = [path.parent for path in model.parent.glob("*/args.yml")]
    folders = [folder for folder in folders if (folder / "config.yml").is_file()]
    named = [folder for folder in folders if folder.name == model.stem]
    if named or len(folders) == 1:
        return (named or folders)[0]
    return None
