"""The loop that collects experience, for every algorithm, on the host and on a device."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ..trees import Tree

Row = dict[str, Tree]  # by the name of its column, a value with an entry for each env


class Step(NamedTuple):
    """What one step of all the envs gives. Those that ended an episode have started the next."""

    observations: Tree  # (envs, ...)
    rewards: Tree  # (envs,)
    dones: Tree  # (envs,)
    # (envs,): where a time limit alone ended the episode. None if it is known that none ended.
    timeouts: Tree
    # Those on which episodes ended. On the host it is a list, with None for any other env. On a
    # device it is (envs, ...), since choosing rows would wait. None if the envs do not give them.
    final_observations: Tree
    info: Tree


class Envs(Protocol):
    """A batch of envs that reset themselves. Its arrays are all NumPy's or all torch's."""

    @property
    def observations(self) -> Tree:
        """Those that the next actions are to answer: (envs, ...)."""

    def step(self, actions: Tree) -> Step:
        """Take one action in each env."""


class Agent(Protocol):
    """An algorithm's part in collecting."""

    def act(self, observations: Tree, index: int) -> tuple[Row, Tree]:
        """Return what is to be stored of its choice, and the actions as the envs take them."""

    def review(self, row: Row, step: Step) -> Step | None:
        """Return the step as it is to be stored, or None to end training. It may edit `row`."""

    def store(self, row: Row, step: Step) -> None:
        """Store the step, and make its observations the current ones."""


def collect(envs: Envs, agent: Agent, indices: Iterable[int]) -> bool:
    """Take a step for each index. Return False if the agent has ended training."""
    for index in indices:
        row, actions = agent.act(envs.observations, index)
        step = agent.review(row, envs.step(actions))
        if step is None:
            return False
        agent.store(row, step)
    return True
