"""A model's interface: all that lies between an env and the policy, as it was in training.

From the env outward: wrappers, with the statistics that they learnt; the rounding of whole-number
actions; the normaliser and the frame stack, in either order; and the policy's own spaces.
"""

from dataclasses import asdict, dataclass, field, replace

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from ..config.schema import Config, Normalize
from ..errors import RequestError
from ..models.normalizers import WHOLE, Normalizer
from ..stored.checkpoints import State
from ..stored.sb3_file import INTERFACE_FORMAT
from .layers import Layer
from .moments import Statistics, moments_in
from .spaces import Space, differs_in_bounds, differs_in_form, observation_refusal, stacking_hint
from .vec_wrappers import InKeyOrder, RoundedActions, has_whole_actions
from .wrapped import WrappedEnvs


@dataclass(frozen=True)
class Interface:
    """What a model was trained to see and do."""

    normalizer: Normalizer | None = None
    frames: int = 1
    wrappers: tuple[Layer, ...] | None = None  # from the inside out; None if they are not known
    statistics: Statistics = field(default_factory=dict)
    drawn: Statistics = field(default_factory=dict)  # what they may have drawn as they were made
    settings: State = field(default_factory=dict)  # the config's keys that make those wrappers
    env_keys: list[str] = field(default_factory=list)  # of the env's own spaces, in their order
    keys: list[str] = field(default_factory=list)  # of the policy's observations, in their order
    action_type: str | None = None  # of whole-number actions, which are rounded
    # The policy's. They are None before there is one, and are stored by SB3.
    observation_space: Space | None = None
    action_space: Space | None = None

    @classmethod
    def asked_by(cls, config: Config) -> "Interface":
        """Return the interface with which a new model starts."""
        normalize = config.env.normalize
        return cls(Normalizer(vars(normalize)) if normalize else None, config.env.frame_stack)

    @classmethod
    def from_stored(cls, stored: State) -> "Interface":
        """Undo `to_store`."""
        values = {name: value for name, value in stored.items() if name != "format"}
        values["normalizer"] = stored["normalizer"] and Normalizer(**stored["normalizer"])
        values["wrappers"] = tuple(Layer(**layer) for layer in stored["wrappers"])
        return cls(**values)

    def to_store(self) -> State:
        """Return it as plain values and arrays, for model.zip and checkpoints."""
        stored = asdict(replace(self, observation_space=None, action_space=None))
        del stored["observation_space"], stored["action_space"]
        return {"format": INTERFACE_FORMAT, **stored}

    def with_spaces(self, observations: Space, actions: Space) -> "Interface":
        """Return it with a policy's spaces."""
        action_type = self.action_type
        if has_whole_actions(actions):
            action_type = np.dtype(actions.dtype).name
        keys = self.keys or _keys(observations)
        named = replace(self, keys=keys, action_type=action_type)
        return replace(named, observation_space=observations, action_space=actions)

    def outside(self) -> list[Layer]:
        """List the wrappers that lie between the env that `env=` names and the policy."""
        return [
            layer
            for layer in self.wrappers or ()
            if layer.name in self.statistics or (layer.changes and not layer.own)
        ]

    def around(self, envs: VecEnv, config: Config, *, training: bool) -> VecEnv:
        """Put the rounding, the normaliser and the frame stack around wrapped envs."""
        if has_whole_actions(envs.action_space):
            envs = RoundedActions(envs)
        # Check now, since SB3's wrappers would fail obscurely. Frame stacking also needs an axis.
        refusal = observation_refusal(envs.observation_space, scalars=self.frames == 1)
        if refusal and (self.normalizer or self.frames > 1):
            raise RequestError(f"In {config.env.id}, {refusal}")
        if self.normalizer is None:
            envs = self._stacked(envs)
        else:
            envs = self._normalised_and_stacked(envs, config, training)
        keys = _keys(envs.observation_space)
        if keys != self.keys and set(keys) == set(self.keys):
            return InKeyOrder(envs, self.keys)
        return envs

    def _normalised_and_stacked(self, envs: VecEnv, config: Config, training: bool) -> VecEnv:
        """The shapes of a trained normaliser's statistics tell what lay beneath it."""
        assert self.normalizer is not None
        # A replay buffer stores what the normaliser was given, so that must have its final shape.
        replays = training and config.algo.replays
        if not replays and self.normalizer.fits(_shapes(envs)):
            return self._stacked(self._normalised(envs, config, training))
        stacked = self._stacked(envs)
        for beneath in (BaseAlgorithm._wrap_env(stacked), stacked):
            if self.normalizer.fits(_shapes(beneath)):
                return self._normalised(beneath, config, training)
        if self.normalizer.fits(_shapes(envs)):
            raise RequestError(
                "The model's observations were normalised and then stacked, and a replay buffer "
                f"needs the other order. algo={config.algo.name} cannot train it further."
            )
        raise self._misfit("observations", stacked.observation_space)

    def _normalised(self, envs: VecEnv, config: Config, training: bool) -> VecNormalize:
        assert self.normalizer is not None
        arguments = dict(self.normalizer.settings)
        if arguments["gamma"] is None:
            arguments["gamma"] = getattr(config.algo, "gamma", 0.99)
        if arguments["norm_obs_keys"] is not None:
            arguments["norm_obs_keys"] = list(arguments["norm_obs_keys"])
        try:
            normalised = VecNormalize(envs, training=training, **arguments)
        except (ValueError, KeyError) as error:
            raise RequestError(
                f"env.normalize does not fit {envs.observation_space}: {error}\nName the parts to "
                "normalise in env.normalize.norm_obs_keys, or set env.normalize.norm_obs=false."
            ) from None
        for key, running in _running_moments(normalised).items():
            vars(running).update(self.normalizer.moments(key))
        vars(normalised.ret_rms).update(self.normalizer.returns)
        return normalised

    def _stacked(self, envs: VecEnv) -> VecEnv:
        try:
            return VecFrameStack(envs, self.frames) if self.frames > 1 else envs
        except (AssertionError, TypeError):
            raise RequestError(
                f"env.frame_stack needs Box observations, not "
                f"{envs.observation_space}. Set env.frame_stack=1."
            ) from None

    def fitted(
        self, wrapped: WrappedEnvs, config: Config, *, training: bool, own_run: bool = False
    ) -> VecEnv:
        """Make envs show a trained model what it knows, or refuse them with both sides shown.

        A run may be evaluated on a variant of its env whose observations have other bounds.
        """
        assert self.observation_space is not None and self.action_space is not None
        missing = self._check_wrappers(wrapped, training)
        envs = self.around(wrapped.envs, config, training=training)
        if differs_in_form(self.action_space, envs.action_space):
            raise self._misfit("actions", envs.action_space)
        if differs_in_bounds(self.action_space, envs.action_space):
            raise self._misfit("actions", envs.action_space)
        seen = envs.observation_space
        if not observation_refusal(seen, scalars=True):
            seen = BaseAlgorithm._wrap_env(envs).observation_space  # with images channels first
        if differs_in_form(self.observation_space, seen):
            raise self._misfit("observations", seen)
        if differs_in_bounds(self.observation_space, seen):
            if missing or not own_run:
                raise self._misfit("observations", seen)
            wrapped.warn_once(
                f"The model was trained on observations in {self.observation_space}, and this "
                f"env's are in {seen}. It gets them as they are."
            )
        if missing:
            wrapped.warn_once(f"The model was trained under {missing}, which this env lacks.")
        for name, saved in self.statistics.items():
            if not (training or saved["tried"]):
                wrapped.warn_once(
                    f"{name} starts as training left it, and is not frozen: it needs its env, or "
                    "writes to a file or a global, so Berth cannot tell which are its statistics."
                )
        wrapped.load_drawn(self.drawn_for(config))
        wrapped.load(self.statistics, frozen=not training)
        return envs

    def drawn_for(self, config: Config) -> Statistics:
        """Return what the wrappers drew, unless the config now gives them other arguments."""
        is_same = self.settings.get("env.wrappers") == config.written["env"]["wrappers"]
        return self.drawn if is_same else {}

    def check_statistics(self, layers: list[Layer], *, training: bool) -> None:
        """Raise unless an env's wrappers and the model's statistics go together."""
        present = [layer.name for layer in layers]
        for layer in layers:
            is_lost = self.wrappers is None and layer.name not in self.statistics
            if layer.normalises and is_lost and not training:
                raise RequestError(
                    f"The env has a {layer.name}, and the model was saved without that wrapper's "
                    "statistics, so it would see other numbers than in training. Train it a "
                    "little further, with `berth resume` or init_from, which saves them."
                )
        for name in self.statistics.keys() - present:
            raise RequestError(
                f"The model was trained under {name}, and has its statistics. This env's wrappers "
                f"are {', '.join(_changing(layers)) or 'none'}. Add it to env.wrappers."
            )

    def _check_wrappers(self, wrapped: WrappedEnvs, training: bool) -> str:
        """Refuse wrappers that cannot be made to act as the model's. Name any that are missing."""
        self.check_statistics(wrapped.layers, training=training)
        present = [layer.name for layer in wrapped.layers]
        is_permuted = self.env_keys != wrapped.keys and sorted(self.env_keys) == sorted(
            wrapped.keys
        )
        if is_permuted and not (self.keys and wrapped.keeps_keys(self.keys)):
            raise RequestError(
                f"The model was trained on an env whose parts are in the order {self.env_keys}, "
                f"and this env's are in the order {wrapped.keys}. Its wrappers join them by their "
                "order, so declare the spaces in the model's."
            )
        added = _changing([layer for layer in self.wrappers or () if not layer.own])
        return ", ".join(name for name in added if name not in present)

    def _misfit(self, what: str, found: Space) -> RequestError:
        trained = self.action_space if what == "actions" else self.observation_space
        assert trained is not None
        hint = ""
        if what == "observations" and self.wrappers is None:
            hint = stacking_hint(trained, found, self.frames)
        message = (
            f"The model was trained on {what} in {trained}, and this env's are in {found}. Give "
            "it an env with the same shapes and bounds: check env, env.kwargs, env.wrappers, "
            f"eval.env and eval.kwargs.{hint}"
        )
        return RequestError(" ".join(message.split()))  # NumPy pads and breaks long bounds


class TrainingInterface:
    """Reads the interface of a model that is being trained."""

    def __init__(
        self, wrapped: WrappedEnvs, model: BaseAlgorithm, config: Config, frames: int
    ) -> None:
        self._wrapped = wrapped
        self._model = model
        actions = wrapped.envs.action_space
        self._latest = Interface(
            frames=frames,
            wrappers=tuple(wrapped.layers),
            settings=_settings(config),
            env_keys=wrapped.keys,
            action_type=np.dtype(actions.dtype).name if has_whole_actions(actions) else None,
        ).with_spaces(model.observation_space, model.action_space)

    def now(self, *, ask_envs: bool = True) -> Interface:
        """Return it. Without `ask_envs`, the wrappers' statistics are those of the last call."""
        statistics = self._wrapped.read() if ask_envs else self._latest.statistics
        drawn = self._wrapped.read_drawn() if ask_envs else self._latest.drawn
        live = self._model.get_vec_normalize_env()
        normalizer = None
        if live is not None:
            settings = {name: getattr(live, name) for name in vars(Normalize())}
            seen = {key: moments_in(each) for key, each in _running_moments(live).items()}
            normalizer = Normalizer(settings, seen, moments_in(live.ret_rms))
        self._latest = replace(
            self._latest, statistics=statistics, drawn=drawn, normalizer=normalizer
        )
        return self._latest


def _settings(config: Config) -> State:
    """Return, as they were written, the keys that an env needs to suit the model."""
    env = config.written["env"]
    vecenv = config.written["vecenv"]
    settings = {
        "env.wrappers": env["wrappers"],
        "env.atari": config.env.atari and vars(config.env.atari),
        "env.adapt_spaces": config.env.adapt_spaces,
        "env.action_limit": config.env.action_limit,
        "vecenv.wrappers": vecenv.get("wrappers"),
        "vecenv.name": config.vecenv.batched and config.vecenv.name,
    }
    return {key: value for key, value in settings.items() if value}


def _keys(space: Space) -> list[str]:
    return list(space.keys()) if isinstance(space, spaces.Dict) else []


def _changing(layers: list[Layer]) -> list[str]:
    return [layer.name for layer in layers if layer.changes]


def _running_moments(normaliser: VecNormalize) -> dict[str, object]:
    running = vars(normaliser).get("obs_rms", {}) if normaliser.norm_obs else {}
    return running if isinstance(running, dict) else {WHOLE: running}


def _shapes(envs: VecEnv) -> dict[str, tuple[int, ...] | None]:
    space = envs.observation_space
    named = dict(space.spaces) if isinstance(space, spaces.Dict) else {WHOLE: space}
    return {key: part.shape for key, part in named.items()}
