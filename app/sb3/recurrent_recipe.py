"""rsl_rl's recipe, for a policy with memory."""

from collections.abc import Iterator, Sequence
from typing import SupportsFloat

import torch

from ..learn.actor_critic import without_padding
from ..trees import Tree
from .recipe import RecipeEngine
from .recurrent_buffers import Drawn
from .recurrent_ppo import RecurrentPPOEngine


class RecurrentRecipeEngine(RecipeEngine, RecurrentPPOEngine):
    """With `shuffle_once` each epoch has the same minibatches, which begin with the first env."""

    _epochs: Sequence[Sequence[tuple[Drawn, list[Tree]]]] = ()  # each with the Gaussian that acted

    def _epoch(self, number: int) -> Iterator[Sequence[Tree]]:
        if number == 0:  # all now, while the policy is still the one that acted
            count = 1 if self._settings.shuffle_once else self.model.n_epochs
            self._epochs = [self._draw_epoch() for _ in range(count)]
        for drawn, gaussian in self._epochs[number % len(self._epochs)]:
            yield [*self._as_batch(drawn), *gaussian]

    def _draw_epoch(self) -> list[tuple[Drawn, list[Tree]]]:
        size = self._share_of(self.model.batch_size)
        drawn = [*self._draw(size, rotated=not self._settings.shuffle_once)]
        if self._over_rollout:
            drawn = self._standardised(drawn)
        return [(each, self._gaussian_of(each) if self._has_exact_kl else []) for each in drawn]

    def _standardised(self, epoch: Sequence[Drawn]) -> list[Drawn]:
        real = torch.cat([each.samples.advantages[each.rows] for each in epoch])
        moments = self._pooled_moments([real])[0] if self.jit.ranks else torch.std_mean(real)[::-1]
        mean, deviation = moments

        def scaled(drawn: Drawn) -> Drawn:
            samples = drawn.samples
            advantages = samples.mask * (samples.advantages - mean) / (deviation + 1e-8)
            return drawn._replace(samples=samples._replace(advantages=advantages))

        return [*map(scaled, epoch)]

    @torch.no_grad()
    def _gaussian_of(self, drawn: Drawn) -> list[Tree]:
        policy = self.model.policy
        samples = drawn.samples
        batch = dict(zip(self._columns, self._as_batch(drawn), strict=True))
        given = samples.observations, samples.lstm_states.pi, samples.episode_starts
        with self._standing_in(batch), self.jit.skipping_validation():
            means, _ = policy._predict(*given, deterministic=True)
        return [without_padding(batch, means), policy.log_std.clone()]

    def _end_training(self, **metrics: SupportsFloat) -> None:
        self._epochs = ()
        super()._end_training(**metrics)
