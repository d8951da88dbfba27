"""Configs, inventories and vec-envs for tests that stay in one process."""

import functools

from hydra.types import RunMode

from app.algorithms.build import build_model
from app.algorithms.fit import choose_policy
from app.config.compose import argument_parser, plain, start_hydra
from app.config.rules import checked_config
from app.devices.gpu import GIB, Gpu
from app.devices.inventory import Inventory
from app.devices.planner import make_plan
from app.envs.start import start_pool
from app.vecenv.masked import vec_env_over
from app.vecenv.wrap import wrap
from tests.simgpu import card

OPEN_POOLS = []  # closed after each test


@functools.cache
def config(*arguments):
    args = argument_parser().parse_intermixed_args(arguments)
    composed = start_hydra(args).compose_config(args.config_name, args.overrides, RunMode.RUN)
    return checked_config(plain(composed))


def cards(count=4, **changes):
    return tuple(Gpu(card(i), i, "A100", 80 * GIB, **changes) for i in range(count))


def node(gpus=None, **changes):
    gpus = cards() if gpus is None else tuple(gpus)
    allowed = {gpu.index: gpu for gpu in gpus if gpu.parent is None}
    usual = {"allowed": allowed, "cores": 8, "memory": 64 * GIB, "torch_cuda": True}
    return Inventory(gpus=gpus, **usual | changes)


def vec_env(settings):
    workers = make_plan(settings, node([])).workers
    OPEN_POOLS.append(start_pool(settings, settings.vecenv.n_envs, workers))
    return vec_env_over(OPEN_POOLS[-1], settings)


def build(*overrides):
    settings = config(*overrides)
    envs = wrap(vec_env(settings), settings, training=True)
    return build_model(settings, envs, choose_policy(settings, envs.observation_space), "cpu")
