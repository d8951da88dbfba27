"""A policy whose actor and critic each have an LSTM, a GRU or no memory, as in rsl_rl."""

from collections.abc import Mapping
from typing import Any

from sb3_contrib.common.recurrent.policies import RecurrentMultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor

from ..errors import RequestError
from ..learn.lstm import RNN_KINDS, Rnn

Settings = Mapping[str, Any] | None  # the `kind`, `units` and `layers`; None for no memory


class MultiInputRnnPolicy(RecurrentMultiInputActorCriticPolicy):
    """It keeps an LSTM's states for both, so that sb3-contrib's buffer and loop serve it."""

    def __init__(
        self, *arguments: Any, actor_rnn: Settings = None, critic_rnn: Settings = None, **named: Any
    ) -> None:
        self._settings = actor_rnn, critic_rnn
        given = [_checked(each) for each in self._settings if each is not None]
        units = max((each["units"] for each in given), default=1)
        layers = max((each["layers"] for each in given), default=1)
        sizes = {"lstm_hidden_size": units, "n_lstm_layers": layers, "enable_critic_lstm": True}
        if clash := named.keys() & {*sizes, "shared_lstm", "lstm_kwargs"}:
            raise RequestError(
                f"This policy takes no {min(clash)}. Give its sizes in policy.kwargs.actor_rnn and "
                "policy.kwargs.critic_rnn."
            )
        named.update(sizes)
        super().__init__(*arguments, **named)
        actor, critic = (Rnn(self.features_dim, layers, units, **s or {}) for s in self._settings)
        self.lstm_actor = actor  # type: ignore[assignment]
        self.lstm_critic = critic  # type: ignore[assignment]
        rate = self.optimizer.defaults["lr"]
        self.optimizer = self.optimizer_class(self.parameters(), lr=rate, **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _build_mlp_extractor(self) -> None:
        widths = (each["units"] if each else self.features_dim for each in self._settings)
        actor, critic = (
            MlpExtractor(width, self.net_arch, self.activation_fn, self.device) for width in widths
        )
        actor.value_net = critic.value_net
        actor.latent_dim_vf = critic.latent_dim_vf
        self.mlp_extractor = actor


def _checked(settings: Any) -> Mapping[str, Any]:
    is_whole = isinstance(settings, Mapping) and settings.keys() == {"kind", "units", "layers"}
    if is_whole and settings["kind"] in RNN_KINDS:
        sizes = settings["units"], settings["layers"]
        if all(type(size) is int and size > 0 for size in sizes):
            return dict(settings)
    raise RequestError(
        f"actor_rnn and critic_rnn are each null, or such as {{kind: gru, units: 256, layers: 1}}, "
        f"with a kind of {' or '.join(RNN_KINDS)}. This is {settings}."
    )
