"""Start a pool of envs: in worker processes if the plan has any, else in this one."""

import contextlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from rich.file_proxy import FileProxy

from .. import terminal
from ..config.schema import Config, EnvConfig
from ..config.suites import is_standard
from ..devices.cuda import ProcessReport
from ..devices.device_plan import ProcessPlan, Rank
from ..process.parent import PATIENCE
from ..state.keeper import Neighbours
from ..stored.checkpoints import State
from ..trees import Tree
from .api import Env
from .arrays import Space, StepArrays
from .batched import BatchedEnvs
from .group import make_group
from .infos import StepInfos
from .make import GroupSpec, Purpose
from .own_files import ASIDE, OwnFiles
from .own_settings import OWN_SETTINGS
from .protocols import Pool, common_spaces
from .rank_files import RankFiles
from .seeds import SeedFor, derive_seed
from .single import SingleEnvs
from .workers import WorkerPool

log = logging.getLogger(__name__)


def start_pool(
    config: Config,
    n_envs: int,
    workers: Sequence[ProcessPlan] = (),
    *,
    training: bool = True,
    cores: int = 1,
    resumes: bool = False,
    rank: Rank = Rank(),  # noqa: B008
) -> Pool:
    """Start `n_envs` envs for training or evaluation: in `workers` if given, else here."""
    evaluation = Purpose.PERIODIC_EVALUATION if config.eval.every else Purpose.EVALUATION
    spec = GroupSpec(
        config.env if training else filmed_apart(config.eval_env),
        config.seed,
        # A callback may change evaluation's envs too.
        checkpointed=(training or bool(config.callbacks)) and config.checkpoint.every != 0,
        replay=config.checkpoint.replay,
        replay_steps=config.checkpoint.replay_steps if training else 0,
        reached=bool(config.callbacks or config.algo.class_ or config.vecenv.wrappers),
        in_worker=bool(workers),
        files=OwnFiles.of(config),
        rank_files=RankFiles.of(config, rank.number) if rank.number else None,
        resumes=resumes,
        vecenv=config.vecenv.name,
        threads=min(n_envs, -(-(config.vecenv.workers or 0) // rank.count) or cores),
        masks=config.algo.uses_masks if config.algo.is_described else None,
        purpose=Purpose.TRAINING if training else evaluation,
        most_envs=None if training else config.eval.episodes,
        rank=rank,
    )
    if workers:
        limits = config.vecenv.step_timeout, config.vecenv.restarts
        seed = derive_seed(config.seed, SeedFor.RANK, rank.number) if rank.number else config.seed
        pool = WorkerPool([spec] * len(workers), workers, *limits, seed)
        pool.first_env = rank.first_env
        return pool
    return LocalPool(spec, n_envs)


def filmed_apart(env: EnvConfig) -> EnvConfig:
    """Gymnasium's `RecordVideo` writes through another program, unseen by `OwnFiles`."""

    def apart(named: State) -> State:
        folder = named.get("video_folder")
        return named | {"video_folder": os.path.join(folder, ASIDE)} if folder else named

    return replace(env, wrappers=tuple((name, apart(named)) for name, named in env.wrappers))


class LocalPool(Pool):
    """A pool whose envs live in the calling process."""

    def __init__(self, spec: GroupSpec, n_envs: int) -> None:
        self.n_envs, self.first_env = n_envs, spec.rank.first_env
        self._watch = StallWatch(lambda: self.name_env(range(n_envs)))
        self._closed = False
        self._spec = spec
        # It would slow a quick env, so after their first step separate envs have it only at need.
        self._swaps_settings = True
        self._is_own_batch = spec.vecenv == "native" and not is_standard(spec.env)
        install_breakpoint_hook()
        with self._watched():
            self._group = make_group(spec, range(n_envs))

    def open(self) -> tuple[Space, Space]:
        spaces = common_spaces(of_each := self._group.spaces())
        if hasattr(self, "arrays"):  # evaluation plays on the training envs
            return spaces
        self.n_envs = len(of_each)  # a factory may have its own count
        self.arrays = StepArrays(*spaces, self.n_envs, None)
        self._group.attach(self.arrays)
        return spaces

    def begin_step(self, actions: Tree) -> None:
        # A worker gets a copy too, so an env that changes its action in place changes nothing else.
        self._actions = actions.copy() if isinstance(actions, np.ndarray) else actions

    def finish_step(self) -> StepInfos:
        if self._swaps_settings or OWN_SETTINGS.differ:
            self._swaps_settings = self._is_own_batch
            with self._watched():
                return self._group.step(self._actions)
        self._watch.calls += 1  # as `_watched` does, but a context manager is too slow here
        try:
            return self._group.step(self._actions)
        finally:
            self._watch.calls += 1

    def each(self, method: str, by_env: Mapping[int, object], *shared: object) -> dict[int, Any]:
        with self._watched():
            return dict(getattr(self._group, method)(by_env, *shared))

    def live_envs(self) -> list[Env] | None:
        return list(self._group.envs.values()) if isinstance(self._group, SingleEnvs) else None

    def neighbours(self) -> Neighbours | None:
        return self._group.neighbours if isinstance(self._group, SingleEnvs) else None

    def batch(self) -> BatchedEnvs | None:
        return self._group if isinstance(self._group, BatchedEnvs) else None

    def observe(self) -> dict[str, ProcessReport]:
        return {}

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            evaluates = self._spec.purpose is not Purpose.TRAINING
            guard = self._spec.guarding_files() if evaluates else contextlib.nullcontext()
            with self._watched(), guard:
                self._group.close()
            self._watch.close()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self._watch.calls += 1
        try:
            with OWN_SETTINGS.in_force():
                yield
        finally:
            self._watch.calls += 1


class StallWatch:
    """A thread that warns, with a stack trace, when a call into the envs takes very long.

    Its owner adds one to `calls` before and after each call, so the count is odd during one.
    """

    def __init__(self, name_env: Callable[[], str]) -> None:
        self.calls = 0
        self._name_env = name_env
        self._owner = threading.get_ident()
        self._over = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        """Stop watching."""
        self._over.set()

    def _watch(self) -> None:
        before = reported = None
        while not self._over.wait(PATIENCE):
            if self.calls % 2 and reported != self.calls == before:
                reported = self.calls
                frame = sys._current_frames()[self._owner]
                if "bdb" in (f.f_globals.get("__name__") for f, _ in traceback.walk_stack(frame)):
                    continue  # someone is at a debugger's prompt
                stack = "".join(traceback.format_stack(frame, 8))
                log.warning(
                    "Still waiting for %s after %g s. To give up on a stuck env, set "
                    "vecenv.step_timeout. It is at:\n%s",
                    self._name_env(),
                    PATIENCE,
                    stack.rstrip(),
                )
            before = self.calls


def install_breakpoint_hook() -> None:
    """Make `breakpoint()` usable under the progress bar, unless the user has configured it."""
    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _debug


def _debug(*_: object, header: str = "", **__: object) -> None:
    import pdb

    if isinstance(sys.stdout, FileProxy):  # the progress bar's: it holds back an unfinished line
        sys.stdout = sys.stdout.rich_proxied_file
    terminal.out.show_cursor()
    print(f"\n{header}")
    pdb.Pdb().set_trace(sys._getframe(1))
