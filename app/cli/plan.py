"""`plan`: check the request and print the device plan. It trains nothing and writes nothing."""

import argparse
import json
import logging

from hydra._internal.hydra import Hydra
from omegaconf import DictConfig

from ..devices.device_plan import FORMAT
from ..devices.inventory import is_free, take_inventory, who_has
from ..devices.planner import make_plan
from ..devices.resolve import with_rendering
from ..hydra_adapter.compose import argument_parser, resolved, start_hydra
from ..hydra_adapter.job_settings import with_env_set
from ..hydra_adapter.origins import naming_files
from ..hydra_adapter.request import check_request, compose_single
from ..terminal import columns

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = argument_parser()
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)
    hydra = start_hydra(args)
    if args.help:
        hydra.app_help(args.config_name, parser, args)
    elif (composed := compose_single(hydra, args)) is None:
        # Not at the top: it would slow down the plan of a single run.
        from ..hydra_adapter.sweeps import compose_master

        with naming_files(master := compose_master(hydra, args)):
            _sweep(hydra, master, args)
    else:
        _single_run(composed, args)


def _single_run(composed: DictConfig, args: argparse.Namespace) -> None:
    config = check_request(composed)
    with naming_files(composed):
        inventory = with_rendering(config, with_env_set(take_inventory()))
        plan = make_plan(config, inventory)
    if args.json:
        print(json.dumps(plan.as_json(), indent=2))
    else:
        log.info("%s", plan.table())
    for warning in plan.warnings:
        log.warning("%s", warning)
    if plan.waits:
        log.warning("The run would wait for a free GPU:\n%s", who_has(inventory.usable, inventory))


def _sweep(hydra: Hydra, master: DictConfig, args: argparse.Namespace) -> None:
    # Not at the top: they would slow down the plan of a single run.
    from ..hydra_adapter.grid import Composer
    from ..hydra_adapter.launcher import open_executor
    from ..hydra_adapter.sweeps import Training, TrainingTask, is_search
    from ..sweep.executors.local import LocalExecutor

    if is_search(master):
        from ..hydra_adapter.searches import Search

        search = Search(hydra, master)
        site, count = search.site, search.settings.n_trials * search.settings.seeds
        names = [["a search of", *search.space.searched]]
        works, needs = search.corners[:1], [*{work.needs for work in search.corners}] * count
    else:
        site = open_executor(resolved(master.hydra.launcher))
        composer = Composer(hydra.config_loader, master, Training())
        jobs = [composer.job(n, each, site.inventory) for n, each in enumerate(composer.grid)]
        works = [job.work for job in jobs if isinstance(job.work, TrainingTask)]
        names, needs, count = composer.grid, [work.needs for work in works], len(jobs)
    how, inventory = site.divide(needs), site.inventory
    rows = [("job", "overrides", "GPU", "learner", "vecenv")]
    described = []
    for number, (work, overrides) in enumerate(zip(works, names, strict=True)):
        plan = make_plan(work.config, site.view(work.needs, number))
        wanted = [*["any free"] * work.needs.any_gpu, *map(inventory.label, work.needs.named)]
        learner = plan.learner.device
        if work.needs.any_gpu and plan.learner.gpu and learner == inventory.label(plan.learner.gpu):
            learner = "its GPU"
        cells = (" ".join(overrides), ", ".join(wanted) or "none", learner)
        rows.append((str(number), *cells, plan.choices["vecenv"].value))
        described.append({"job": number, "overrides": overrides, "needs": wanted, **plan.as_json()})
    if args.json:
        slots = site.capacity if isinstance(site, LocalExecutor) else None
        document = {"format": FORMAT, "slots": slots, "cores_per_job": plan.cores}
        print(json.dumps({**document, "jobs": described}, indent=2))
    else:
        log.info("%s\n\n%d job(s): %s", columns(rows), count, how)
    pool = site.slots.pool if isinstance(site, LocalExecutor) else []
    if taken := [gpu for gpu in pool if not is_free(gpu, inventory)]:
        log.warning("Not free at present:\n%s", who_has(taken, inventory))
