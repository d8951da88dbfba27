"""Configs, inventories and vec-envs for tests that stay in one process."""

import functools

from berth.cli.saved_policy import read_request
from berth.config.rules import checked_config
from berth.devices.allocation import allocate, request_devices
from berth.devices.gpu import GIB, Gpu
from berth.devices.inventory import Inventory
from berth.devices.planner import make_plan
from berth.envs.interface import Interface, TrainingInterface
from berth.envs.pool import start_pool
from berth.envs.vecenv import vec_env_over
from berth.envs.wrapped import WrappedEnvs
from berth.evaluation.episodes import EvaluationEnvs
from berth.evaluation.onnx_export import export
from berth.hydra_adapter.compose import resolved
from berth.hydra_adapter.request import CommandLine
from berth.sb3.build import build_model
from berth.sb3.compatibility import choose_policy
from berth.sb3.loading import load_file, load_saved
from berth.sb3.saving import policy_files
from berth.stored.checkpoints import Checkpoints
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


def wrap(envs, settings):
    """All that a new run puts around its envs."""
    wrapped = WrappedEnvs(envs, settings)
    return Interface.asked_by(settings).around(wrapped.envs, settings, training=True)


def build(*overrides):
    return build_from(config(*overrides))


def saved_run(folder, *overrides, steps=32):
    return saved_run_from(folder, config("preset=none", *overrides), steps)


def saved_run_from(folder, settings, steps):
    """Train in this process, and leave what a run would. Returns the model, which is still live."""
    wrapped = WrappedEnvs(vec_env(settings), settings)
    wrapped.read()
    envs = Interface.asked_by(settings).around(wrapped.envs, settings, training=True)
    model = build_model(settings, envs, choose_policy(settings, envs.observation_space), "cpu")
    model.learn(steps)
    interface = TrainingInterface(wrapped, model, settings, settings.env.frame_stack).now()
    Checkpoints(folder).write_config(settings.written)
    for name, content in {**policy_files(model, interface), "run.json": b"{}"}.items():
        (folder / name).write_bytes(content)
    return model


def evaluation_pool(settings):
    OPEN_POOLS.append(start_pool(settings, settings.vecenv.n_envs, training=False))
    return OPEN_POOLS[-1]


def played(path, *overrides):
    """The episodes that `berth evaluate` plays, with the envs in this process."""
    request = read_request(path, ["vecenv=dummy", *overrides])
    settings = request.config
    if request.file:
        saved = load_file(request.file, settings, "cpu")
    else:
        saved = load_saved(request.run, request.model, settings, "cpu")
    envs = EvaluationEnvs(settings, evaluation_pool(settings), own_run=request.in_run)
    return envs.play(saved.policy, saved.interface)


def exported(run, wrappers=None, vecenv="dummy"):
    """The graph that `berth export` writes, and what it says of it."""
    settings = read_request(run, [f"vecenv={vecenv}", "eval.episodes=1"]).config
    return export(
        settings, evaluation_pool(settings), load_saved(run, "last", settings, "cpu"), wrappers
    )


def build_from(settings):
    envs = wrap(vec_env(settings), settings)
    return build_model(settings, envs, choose_policy(settings, envs.observation_space), "cpu")
