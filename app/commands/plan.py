"""`plan`: check the request and print the device plan. It trains nothing and writes nothing."""

import argparse
import itertools
import json
import logging

from hydra._internal.hydra import Hydra
from hydra.types import RunMode

from app.commands.request import check_request
from app.config.compose import argument_parser, plain, start_hydra
from app.devices.cards import is_free, who_has
from app.devices.inventory import take_inventory
from app.devices.plan import FORMAT
from app.devices.planner import make_plan
from app.devices.resolve import with_rendering
from app.terminal import columns

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = argument_parser()
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)
    hydra = start_hydra(args)
    if args.help:
        hydra.app_help(args.config_name, parser, args)
    elif args.multirun:
        _sweep(hydra, args)
    else:
        _single_run(hydra, args)


def _single_run(hydra: Hydra, args: argparse.Namespace) -> None:
    composed = hydra.compose_config(args.config_name, args.overrides, RunMode.RUN)
    config = check_request(composed)
    inventory = with_rendering(config, take_inventory())
    plan = make_plan(config, inventory)
    if args.json:
        print(json.dumps(plan.as_json(), indent=2))
    else:
        log.info("%s", plan.table())
    for warning in plan.warnings:
        log.warning("%s", warning)
    if plan.waits:
        log.warning("The run would wait for a free GPU:\n%s", who_has(inventory.usable, inventory))


def _sweep(hydra: Hydra, args: argparse.Namespace) -> None:
    # Not at the top: they would slow down the plan of a single run.
    from app.commands.sweep import Training, TrainingWork, compose_master
    from app.launch.compose import Composer
    from app.launch.slots import Slots, gpu_pool, read_settings

    master, inventory = compose_master(hydra, args), take_inventory()
    settings = read_settings(plain(master.hydra.launcher))
    gpu_pool(settings, inventory)
    composer = Composer(hydra.config_loader, master, Training())
    jobs = [composer.job(number, each, inventory) for number, each in enumerate(composer.grid)]
    slots = Slots(settings, inventory, [job.work.needs for job in jobs])
    examples = itertools.cycle(slots.pool)
    rows = [("job", "overrides", "GPU", "learner", "vecenv")]
    described = []
    for job in jobs:
        assert isinstance(job.work, TrainingWork)
        needs = job.work.needs
        plan = make_plan(job.work.config, slots.view(next(examples) if needs.any_gpu else None))
        wanted = [*["any free"] * needs.any_gpu, *map(inventory.label, needs.named)]
        learner = plan.learner.device
        if needs.any_gpu and plan.learner.gpu and learner == inventory.label(plan.learner.gpu):
            learner = "its GPU"
        cells = (" ".join(job.overrides), ", ".join(wanted) or "none", learner)
        rows.append((str(job.number), *cells, plan.choices["vecenv"].value))
        described.append(
            {"job": job.number, "overrides": job.overrides, "needs": wanted, **plan.as_json()}
        )
    if args.json:
        document = {"format": FORMAT, "slots": slots.count, "cores_per_job": slots.cores}
        print(json.dumps({**document, "jobs": described}, indent=2))
    else:
        log.info("%s\n\n%d job(s): %s", columns(rows), len(jobs), slots)
    if taken := [gpu for gpu in slots.pool if not is_free(gpu, inventory)]:
        log.warning("Not free at present:\n%s", who_has(taken, inventory))
