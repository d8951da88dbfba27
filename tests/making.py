"""Configs, inventories and vec-envs for tests that stay in one process."""

import functools

from berth.algorithms.build import build_model
from berth.algorithms.compatibility import choose_policy
from berth.config.rules import checked_config
from berth.devices.allocation import allocate, request_devices
from berth.devices.gpu import GIB, Gpu
from berth.devices.inventory import Inventory
from berth.devices.planner import make_plan
from berth.envs.pool import start_pool
from berth.envs.vecenv import vec_env_over, wrap
from berth.hydra_adapter.compose import resolved
from berth.hydra_adapter.request import CommandLine
from tests.simgpu import card

OPEN_POOLS = []  # closed after each test


@functools.cache
def config(*arguments):
    return checked_config(resolved(CommandLine(arguments).compose()))


def cards(count=4, **changes):
    return tuple(Gpu(card(i), i, "A100", 80 * GIB, **changes) for i in range(count))


def node(gpus=None, **changes):
    gpus = cards() if gpus is None else tuple(gpus)
    allowed = {gpu.index: gpu for gpu in gpus if gpu.parent is None}
    usual = {"allowed": allowed, "cores": 8, "memory": 64 * GIB, "torch_cuda": True}
    return Inventory(gpus=gpus, **usual | changes)


def plan_for(settings, inventory, rendering=None):
    """A single run's plan, on a node whose GPUs render as `rendering` says."""
    allocation = allocate(request_devices(settings, inventory), inventory)
    return make_plan(settings, inventory, allocation, rendering and (lambda *_: rendering))


def vec_env(settings):
    workers = plan_for(settings, node([])).workers
    OPEN_POOLS.append(start_pool(settings, settings.vecenv.n_envs, workers))
    return vec_env_over(OPEN_POOLS[-1], settings)


def build(*overrides):
    return build_from(config(*overrides))


def build_from(settings):
    envs = wrap(vec_env(settings), settings, training=True)
    return build_model(settings, envs, choose_policy(settings, envs.observation_space), "cpu")
