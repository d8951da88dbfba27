"""`make_plan`: the one, pure function that decides what each process of a job gets."""

from collections.abc import Iterator
from dataclasses import replace

from ..config.algorithms import OffPolicy
from ..config.schema import Config
from ..config.suites import cpu_suite, suite_of
from ..errors import RequestError
from .device_plan import AT_START, Choice, Plan, ProcessPlan
from .inventory import Inventory, is_free, who_has
from .learner_setup import choose_engine, gains_from_gpu, policy_in_advance, useful_threads
from .roles import SMALL, Role, Roles, assign_roles
from .variables import users_threads, variables_for

# Evaluation plays its episodes side by side. The known suites are cheap enough for this many.
_CHEAP_EVAL_ENVS = 10


def make_plan(
    config: Config, inventory: Inventory, policy: str | None = None, *, gpu_computes: bool = True
) -> Plan:
    """`policy` is the kind that the env's spaces call for, and `gpu_computes` what torch found.

    They settle what was left for the start, and never change a mask.
    """
    policy = policy or policy_in_advance(config)
    roles = assign_roles(config, inventory)
    vecenv = _choose_vecenv(config, inventory, roles)
    batched = config.vecenv.batched
    subproc = vecenv.value == "subproc" or bool(batched and _reason_for_workers(config, roles))
    learner = _learner(config, inventory, roles, policy, gpu_computes, holds_envs=not subproc)

    def child(name: str, kind: str, role: Role, envs: range) -> ProcessPlan:
        variables = variables_for(role.gpu, 1, inventory, config.env.id)
        device = inventory.label(role.gpu) if role.gpu else "cpu"
        threads = users_threads(inventory) or 1
        return ProcessPlan(name, kind, device, role.gpu, threads, variables, envs, role.why)

    n_envs = config.vecenv.n_envs
    count = (config.vecenv.workers or min(n_envs, inventory.cores)) if subproc else 0
    count = min(count, 1) if batched else count
    shares = [range(n_envs * i // count, n_envs * (i + 1) // count) for i in range(count)]
    workers = [child(f"env worker {i}", "env", roles.envs, envs) for i, envs in enumerate(shares)]
    if count == inventory.cores == len(inventory.affinity) and cpu_suite(config.env):
        # With a worker for every core, the kernel would often wake two of them on the same one.
        workers = [replace(w, core=c) for w, c in zip(workers, inventory.affinity, strict=True)]

    judged = eval_envs(config) if config.eval.every else 0
    eval_worker = evaluator = None
    if roles.eval and _differs(roles.eval, roles):
        evaluator = child("evaluator", "eval", roles.eval, range(judged))
    elif judged and config.eval.background:
        evaluator = child("evaluator", "eval", _beside(roles), range(judged))
        evaluator = replace(evaluator, device=learner.device)
    elif judged and subproc:
        eval_worker = child("eval worker", "eval", roles.envs, range(judged))

    choices = {"vecenv": vecenv, "policy": _policy(config, policy), "preset": _preset(config)}
    if updates := _updates(config):
        choices["updates"] = updates
    engine, backend = choose_engine(config, policy, learner.device)
    choices |= {"engine": engine, **({"backend": backend} if backend else {})}
    plan = Plan(
        learner=learner,
        workers=tuple(workers),
        eval_worker=eval_worker,
        evaluator=evaluator,
        eval_envs=judged,
        choices=choices,
        warnings=(),
        waits=roles.waits,
        cores=inventory.cores,
        memory=inventory.memory,
    )
    return replace(plan, warnings=tuple(_warnings(plan, roles, inventory)))


def _choose_vecenv(config: Config, inventory: Inventory, roles: Roles) -> Choice:
    learner, envs = roles.learner, roles.envs
    two_cards = learner.gpu and envs.gpu and learner.gpu != envs.gpu
    name = config.vecenv.name
    if name == "dummy" and two_cards:
        raise RequestError(
            f"With vecenv=dummy the envs live in the learner's process, which cannot be on both "
            f"{learner.gpu} and {envs.gpu}. Use vecenv=subproc, or one GPU for both."
        )
    reason, suite = _reason_for_workers(config, roles), cpu_suite(config.env)
    if name != "auto":
        apart = f"; in a process of its own, since {reason}"
        return Choice(name, f"as asked{apart if reason and config.vecenv.batched else ''}")
    if reason:
        return Choice("subproc", f"auto: {reason}")
    if config.vecenv.n_envs == 1:
        return Choice("dummy", "auto: there is one env")
    if inventory.cores == 1:
        return Choice("dummy", "auto: there is one core")
    if suite and suite.quick:
        return Choice("dummy", f"auto: {suite.name} envs step too quickly to gain from workers")
    return Choice("subproc", f"auto: {config.vecenv.n_envs} envs can share {inventory.cores} cores")


def _reason_for_workers(config: Config, roles: Roles) -> str | None:
    learner, envs = roles.learner, roles.envs
    two_cards = learner.gpu and envs.gpu
    if learner.gpu != envs.gpu and (two_cards or "cpu" in (learner.asked, envs.asked)):
        return "the learner and the envs are on different devices"
    keys = ("step_timeout", "restarts", *(() if config.vecenv.batched else ["workers"]))
    return next((f"vecenv.{key} is set" for key in keys if getattr(config.vecenv, key)), None)


def _beside(roles: Roles) -> Role:
    """What one process needs to see, to run the policy and the envs where training does."""
    learner, envs = roles.learner, roles.envs
    if learner.gpu and envs.gpu and learner.gpu != envs.gpu:
        raise RequestError(
            f"eval.background runs the policy and its envs in one process, which cannot be on "
            f"both {learner.gpu} and {envs.gpu}. Give it a device with device.eval."
        )
    return replace(learner, gpu=learner.gpu or envs.gpu, why="eval.background=true")


def _learner(
    config: Config,
    inventory: Inventory,
    roles: Roles,
    policy: str | None,
    gpu_computes: bool,
    holds_envs: bool,
) -> ProcessPlan:
    role = roles.learner
    device, why = inventory.label(role.gpu) if role.gpu else "cpu", role.why
    if role.gpu and role.asked == "auto":
        gains = gains_from_gpu(config, policy)
        if not gpu_computes:
            device, why = "cpu", "auto: torch cannot compute on the GPU"
        elif gains is None:
            device, why = AT_START, "auto: the CPU for vectors, the GPU for images and dicts"
        elif not gains:
            device, why = "cpu", f"auto: {SMALL}"
    threads = config.device.threads or users_threads(inventory)
    if threads is None and device != AT_START:
        threads = useful_threads(config, policy, inventory.cores) if device == "cpu" else 1
    if not holds_envs:
        variables = variables_for(role.gpu, threads or 1, inventory)
        return ProcessPlan("learner", "learner", device, role.gpu, threads, variables, why=why)
    gpu = role.gpu or roles.envs.gpu
    if roles.envs.gpu and device == "cpu":
        why += f"; its envs are on {inventory.label(roles.envs.gpu)} ({roles.envs.why})"
    variables = variables_for(gpu, threads or 1, inventory, config.env.id)
    envs = range(config.vecenv.n_envs)
    return ProcessPlan("learner", "learner", device, gpu, threads, variables, envs, why)


def _differs(evaluation: Role, roles: Roles) -> bool:
    undecided = roles.learner.asked == "auto" and roles.learner.gpu is not None
    return undecided or not evaluation.gpu == roles.learner.gpu == roles.envs.gpu


def eval_envs(config: Config) -> int:
    most = _CHEAP_EVAL_ENVS if suite_of(config.env.id) else config.vecenv.n_envs
    return min(config.eval.episodes, most)


def _policy(config: Config, policy: str | None) -> Choice:
    if config.policy.name == "lstm":
        return Choice("lstm", "as asked, with sb3-contrib's RecurrentPPO")
    if config.policy.name != "auto":
        return Choice(config.policy.name, "as set")
    return Choice(policy or AT_START, "auto: from the observation space")


def _preset(config: Config) -> Choice:
    preset, subject = config.preset, f"{config.algo.name} on {config.env.id}"
    if preset.source:
        return Choice(
            "tuned" if preset.name == "tuned" else "file", f"for {subject}, from {preset.source}"
        )
    if preset.name == "tuned":
        return Choice("none", f"nothing is tuned for {subject}, so SB3's defaults apply")
    return Choice(preset.name, "as asked")


def _updates(config: Config) -> Choice | None:
    """How often an off-policy algorithm learns, which more envs make rarer without a word."""
    algo, n_envs = config.algo, config.vecenv.n_envs
    if not isinstance(algo, OffPolicy) or algo.train_freq[1] != "step" or not algo.gradient_steps:
        return None
    samples = algo.train_freq[0] * n_envs
    ratio = samples / algo.gradient_steps if algo.gradient_steps > 0 else 1
    why = f"algo.gradient_steps={algo.gradient_steps} for {samples} sample(s) from {n_envs} env(s)"
    tuned = config.preset.samples_per_update
    usual = tuned or (ratio / n_envs if algo.gradient_steps > 0 else ratio)
    if usual != ratio:
        whose = "the preset was tuned for" if tuned else "one env would make"
        steps = max(1, round(samples / usual))
        why += f"; {whose} {_per_sample(usual)}, as algo.gradient_steps={steps} would here"
    return Choice(_per_sample(ratio), why)


def _per_sample(ratio: float) -> str:
    """From the number of samples for each update."""
    return f"1 per {ratio:.3g} samples" if ratio > 1 else f"{1 / ratio:.3g} per sample"


def _warnings(plan: Plan, roles: Roles, inventory: Inventory) -> Iterator[str]:
    if not plan.workers and roles.envs.asked == "cpu" and plan.learner.gpu:
        yield (
            "With vecenv=dummy the envs live in the learner's process and see its GPU, although "
            "they were put on the CPU. vecenv=subproc hides it from them."
        )
    for gpu in plan.gpus:
        if inventory.is_exclusive(gpu):
            sharers = sum(process.gpu == gpu for process in plan.processes)
            yield (
                f"{gpu} is in exclusive mode: only one process can hold a context on it, and "
                f"{sharers} of this run will see it."
            )
        if not inventory.grant and not plan.waits and not is_free(gpu, inventory):
            yield f"This run shares {who_has([gpu], inventory).strip()}."
