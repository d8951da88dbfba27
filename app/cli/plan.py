"""`plan`: check the request and print the device plan. It trains nothing and writes nothing."""

import json
import logging

from ..devices.allocation import allocate, request_devices, waiting_notice
from ..devices.device_plan import FORMAT
from ..devices.inventory import take_inventory
from ..devices.planner import make_plan
from ..devices.rendering import probe_rendering
from ..hydra_adapter.compose import Composed
from ..hydra_adapter.job_settings import with_env_set
from ..hydra_adapter.origins import naming_files
from ..hydra_adapter.request import CommandLine, check_request
from ..terminal import columns

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    """Run the command."""
    command = CommandLine(arguments, "--json")
    if command.args.help:
        command.answer_flags()
    elif (composed := command.compose_single()) is None:
        with naming_files(master := command.compose_sweep()):
            _sweep(command, master)
    else:
        _single_run(composed, command.args.json)


def _single_run(composed: Composed, as_json: bool) -> None:
    config = check_request(composed)
    with naming_files(composed):
        inventory = with_env_set(take_inventory())
        request = request_devices(config, inventory)
        allocation = allocate(request, inventory)
        plan = make_plan(config, inventory, allocation, probe_rendering)
    if as_json:
        print(json.dumps(plan.as_json(plan.expected), indent=2))
    else:
        log.info("%s", plan.table(plan.expected))
    for warning in plan.warnings:
        log.warning("%s", warning)
    if allocation.waiting:
        notice = waiting_notice([request.needs], inventory, inventory.usable)
        log.warning("%s", notice.replace("Waiting", "The run would wait", 1))


def _sweep(command: CommandLine, master: Composed) -> None:
    # Not at the top: they would slow down the plan of a single run.
    from ..hydra_adapter.sweeps import grid_jobs, planned_sweep, tuner_of
    from ..hydra_adapter.tasks import TrainingTask

    sweep = planned_sweep(master)
    if (tuner := tuner_of(master)) == "pbt":
        from ..hydra_adapter.populations import new_population

        state, first = new_population(command, sweep)
        count = state.settings.population
        shown = [(["a population over", *(line.partition("=")[0] for line in state.space)], first)]
        needs = [first.needs] * count
    elif tuner:
        from ..hydra_adapter.searches import Search

        search = Search(command, sweep)
        count = search.settings.n_trials * search.settings.seeds
        shown = [(["a search of", *search.space.searched], search.corners[0])]
        needs = search.needs * count
    else:
        jobs = grid_jobs(command, sweep)
        shown = [(job.overrides, job.task) for job in jobs if isinstance(job.task, TrainingTask)]
        needs, count = [job.task.needs for job in jobs], len(jobs)
    executor = sweep.executor
    how, inventory = executor.prepare(needs), executor.inventory
    rows, described = [("job", "overrides", "GPU", "learner", "vecenv")], []
    for number, (overrides, task) in enumerate(shown):
        plan = task.preview(inventory, allocation := executor.example(task.needs, number))
        wanted = ["any free"] * task.needs.to_choose
        wanted += map(inventory.label, task.needs.named)
        learner = plan.learner.device(plan.expected)
        if task.needs.any_gpu and plan.expected.on_gpu:
            learner = "its GPU"
        cells = (" ".join(overrides), ", ".join(wanted) or "none", learner)
        rows.append((str(number), *cells, plan.choices["vecenv"].value))
        described.append({"job": number, "overrides": overrides, "needs": wanted})
        described[-1] |= plan.as_json(plan.expected)
    if command.args.json:
        slots = None if executor.gpus is None else executor.capacity
        document = {"format": FORMAT, "slots": slots, "cores_per_job": allocation.cores}
        print(json.dumps({**document, "jobs": described}, indent=2))
    else:
        log.info("%s\n\n%d job(s): %s", columns(rows), count, how)
    if taken := [gpu for gpu in executor.gpus or () if not inventory.is_free(gpu)]:
        log.warning("Not free at present:\n%s", inventory.who_has(taken))
