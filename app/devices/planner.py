"""Make a job's plan from its allocation: which processes it has, and what each is born with."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ..config.algorithms import Custom, OffPolicy
from ..config.schema import Config, EnvConfig
from ..config.suites import can_share_process, cpu_suite, is_standard
from ..errors import RequestError
from .allocation import (
    Allocation,
    Request,
    RoleRequest,
    ranks_here,
    ranks_sharing,
    request_devices,
    request_of_rank,
)
from .device_plan import Choice, Plan, ProcessPlan, Rank, Role
from .gpu import MASK, Gpu
from .inventory import Inventory
from .learner_setup import LearnerSetup, choose_setup, policy_in_advance
from .rendering import Rendering

THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
WAIT_POLICY = "OMP_WAIT_POLICY"
# Evaluation plays its episodes side by side. The known suites are cheap enough for this many.
_CHEAP_EVAL_ENVS = 10

Probe = Callable[[Config, Inventory, Collection[Gpu | None]], Rendering]


def make_plan(
    config: Config,
    inventory: Inventory,
    allocation: Allocation,
    probe: Probe | None = None,
    *,
    training: bool = True,
) -> Plan:
    """Decide what each process of a job gets.

    `probe` finds how the envs' GPUs render, and is all that may look at the real node. Without
    `training`, the plan is for a saved policy, which takes the learner's place.
    """
    count = config.device.ranks
    request_devices(config, inventory)  # which refuses what the node cannot give
    if count == 1:
        return _plan_rank(config, inventory, allocation, Rank(), probe, training)
    cores = max(1, allocation.cores // ranks_sharing(config, inventory))
    plans = []
    for place, number in enumerate(ranks_here(config, inventory)):
        named = request_of_rank(config, inventory, number).needs.named
        chosen = allocation.chosen[place : place + 1]
        own = replace(allocation, cores=cores, named=named, chosen=chosen)
        rank = Rank(number, count, config.vecenv.n_envs // count * number)
        plans.append(_plan_rank(config, inventory, own, rank, probe, training))
    warnings = dict.fromkeys(warning for plan in plans for warning in plan.warnings)
    whole = replace(allocation, cores=cores)
    return replace(plans[0], allocation=whole, others=tuple(plans[1:]), warnings=tuple(warnings))


def _plan_rank(
    config: Config,
    inventory: Inventory,
    allocation: Allocation,
    rank: Rank,
    probe: Probe | None,
    training: bool,
) -> Plan:
    request, environ = request_of_rank(config, inventory, rank.number), inventory.environ
    if rank.number:
        config = replace(config, eval=replace(config.eval, every=0))
    learner, envs = _placed(request.learner, allocation), _placed(request.envs, allocation)
    vecenv = _choose_vecenv(config, allocation.cores, learner, envs)
    apart = config.vecenv.batched and _reason_for_workers(config, learner, envs)
    has_workers = bool(vecenv.value == "subproc" or apart)
    learner_gpu = learner.gpu if has_workers else learner.gpu or envs.gpu
    evaluator = request.eval and _placed(request.eval, allocation)
    # An evaluator that would see just what the learner and the envs see is not worth a process.
    undecided = learner.asked == "auto" and learner.gpu
    if evaluator and not undecided and evaluator.gpu == learner.gpu == envs.gpu:
        evaluator = None
    if beside := bool(not evaluator and config.eval.every and config.eval.background):
        evaluator = _beside(learner, envs)
    env_gpus = {envs.gpu if has_workers else learner_gpu, *([evaluator.gpu] if evaluator else [])}
    rendering = probe(config, inventory, env_gpus) if probe else Rendering()
    asked = config.device.threads or _users_threads(environ)
    policy, has_gpu = policy_in_advance(config), learner.gpu is not None
    expected = choose_setup(config, policy, has_gpu, asked, allocation.cores)

    def process(name: str, role: Role, gpu: Gpu | None, held: range, why: str) -> ProcessPlan:
        leads = role is Role.LEARNER
        renders = rendering.variables(gpu, environ, config.env.id) if held else {}
        variables = variables_for(gpu, (expected.threads or 1) if leads else 1, environ, renders)
        threads = None if leads else _users_threads(environ) or 1
        label = inventory.label(gpu) if gpu else ""
        follows = leads or (beside and role is Role.EVAL)
        return ProcessPlan(name, role, gpu, label, threads, variables, held, why, None, follows)

    n_envs = config.vecenv.n_envs // rank.count
    count = _worker_count(config, config.env, n_envs, allocation.cores) if has_workers else 0
    if count and config.vecenv.workers:
        count = min(count, max(1, config.vecenv.workers // rank.count))
    workers = [
        process(rank.name_for(f"env worker {number}"), Role.ENV, envs.gpu, share, envs.why)
        for number, share in enumerate(share_out(n_envs, count))
    ]
    if count == allocation.cores == len(inventory.affinity) and cpu_suite(config.env):
        # With a worker for every core, the kernel would often wake two of them on the same one.
        workers = [replace(w, core=c) for w, c in zip(workers, inventory.affinity, strict=True)]
    name, why = rank.name_for("learner") if training else "policy", learner.why
    if not training and config.device.learner == "cpu":
        why = "the CPU, unless a GPU is asked for"
    main = process(name, Role.LEARNER, learner_gpu, range(0 if workers else n_envs), why)
    judged = range(eval_envs(config) if config.eval.every else 0)
    remote = None
    eval_shares = share_out(len(judged), _eval_worker_count(config, bool(workers), bool(evaluator)))
    if evaluator:
        own = range(0) if eval_shares else judged
        remote = process("evaluator", Role.EVAL, evaluator.gpu, own, evaluator.why)
    judge = evaluator or envs
    eval_workers = []
    for number, share in enumerate(eval_shares):
        name = f"eval worker {number}" if len(eval_shares) > 1 else "eval worker"
        worker = process(name, Role.EVAL, judge.gpu, share, judge.why)
        eval_workers.append(replace(worker, follows_learner=False))
    everyone = [each for each in (main, *workers, *eval_workers, remote) if each]
    held = f"; its envs are on {inventory.label(envs.gpu)} ({envs.why})" if envs.gpu else ""
    return Plan(
        allocation=allocation,
        learner=main,
        workers=tuple(workers),
        eval_workers=tuple(eval_workers),
        evaluator=remote,
        eval_envs=len(judged),
        learner_has_gpu=has_gpu,
        threads_asked=asked,
        expected=expected,
        choices=_choices(config, vecenv) if training else {},
        held_envs="" if workers else held,
        warnings=tuple(_warnings(everyone, envs, inventory, allocation)),
        rank=rank,
    )


def checked_request(config: Config, inventory: Inventory) -> Request:
    """Read a job's request, and refuse at once what its plan would refuse after a wait for GPUs."""
    request = request_devices(config, inventory)
    chosen = tuple(inventory.usable[:1] * request.needs.to_choose)
    example = Allocation(inventory.cores, inventory.memory, request.needs.named, chosen)
    make_plan(config, inventory, example)
    return request


def settle(config: Config, plan: Plan, policy: str, *, gpu_computes: bool = True) -> LearnerSetup:
    """Choose the learner's setup, now that the env's spaces have decided the kind of policy."""
    threads, cores = config.device.threads or plan.threads_asked, plan.allocation.cores
    return choose_setup(config, policy, plan.learner_has_gpu, threads, cores, gpu_computes)


def share_out(n_envs: int, workers: int) -> list[range]:
    """Divide the envs evenly among the workers."""
    return [range(n_envs * i // workers, n_envs * (i + 1) // workers) for i in range(workers)]


def variables_for(
    gpu: Gpu | None, threads: int, environ: Mapping[str, str], more: Mapping[str, str]
) -> dict[str, str]:
    """Return the mask that holds a process to `gpu`, and defaults that yield to the user's own."""
    defaults = dict.fromkeys(THREADS, str(_users_threads(environ) or threads))
    defaults[WAIT_POLICY] = "passive"  # or idle threads spin against other jobs, and each other
    if gpu is None:
        defaults["JAX_PLATFORMS"] = "cpu"
    else:
        defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes 75% of the card
        defaults["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # or its physics runs in TF32
    kept = {name: environ.get(name, value) for name, value in {**defaults, **more}.items()}
    return {MASK: gpu.uuid if gpu else "", **kept}


def eval_envs(config: Config) -> int:
    """Return how many envs evaluation plays side by side."""
    most = _CHEAP_EVAL_ENVS if is_standard(config.eval_env) else config.vecenv.n_envs
    return min(config.eval.episodes, most)


def _worker_count(config: Config, env: EnvConfig, n_envs: int, cores: int) -> int:
    """An env of the user's may keep state in its process, so it shares one only when asked to."""
    if config.vecenv.batched:
        return 1
    return min(n_envs, config.vecenv.workers or (cores if is_standard(env) else n_envs))


def _eval_worker_count(config: Config, has_workers: bool, has_evaluator: bool) -> int:
    """With none, evaluation's envs are in the process that runs its policy."""
    if not config.eval.every or config.eval.shared:
        return 0
    is_own = not is_standard(config.eval_env)
    count = _worker_count(config, config.eval_env, eval_envs(config), 1) if is_own else 1
    may_share = config.vecenv.name == "dummy" or config.vecenv.batched
    if has_evaluator:
        return 0 if may_share or count == 1 else count
    if has_workers:
        return count
    if config.vecenv.name == "native":  # Isaac Lab and Genesis allow one simulator a process
        return 0 if can_share_process(config.eval_env) else 1
    return count if is_own and not may_share else 0


def _users_threads(environ: Mapping[str, str]) -> int | None:
    value = environ.get(THREADS[0], "")
    return int(value) or None if value.isdecimal() else None


def _placed(role: RoleRequest, allocation: Allocation) -> RoleRequest:
    """A role that takes any GPU, with the one that was chosen."""
    if not role.any_gpu:
        return role
    if not allocation.chosen:
        return RoleRequest(role.asked, "auto: every GPU is largely full")
    shares = "; no GPU is free, so it shares the emptiest"
    [gpu] = allocation.chosen
    why = role.why + shares if gpu in allocation.shared else role.why
    return RoleRequest(role.asked, why, gpu)


def _beside(learner: RoleRequest, envs: RoleRequest) -> RoleRequest:
    """What one process needs to see, to run the policy and the envs where training does."""
    if learner.gpu and envs.gpu and learner.gpu != envs.gpu:
        raise RequestError(
            f"eval.background runs the policy and its envs in one process, which cannot be on "
            f"both {learner.gpu} and {envs.gpu}. Give it a device with device.eval."
        )
    return RoleRequest(learner.asked, "eval.background=true", learner.gpu or envs.gpu)


def _choose_vecenv(config: Config, cores: int, learner: RoleRequest, envs: RoleRequest) -> Choice:
    two_cards = learner.gpu and envs.gpu and learner.gpu != envs.gpu
    name = config.vecenv.name
    if name == "dummy" and two_cards:
        raise RequestError(
            f"With vecenv=dummy the envs live in the learner's process, which cannot be on both "
            f"{learner.gpu} and {envs.gpu}. Use vecenv=subproc, or one GPU for both."
        )
    reason, suite = _reason_for_workers(config, learner, envs), cpu_suite(config.env)
    if name != "auto":
        apart = f"; in a process of its own, since {reason}"
        return Choice(name, f"as asked{apart if reason and config.vecenv.batched else ''}")
    if reason:
        return Choice("subproc", f"auto: {reason}")
    if config.vecenv.n_envs == 1:
        return Choice("dummy", "auto: there is one env")
    if not is_standard(config.env):
        return Choice("subproc", "auto: each env of your own has a process to itself")
    if cores == 1:
        return Choice("dummy", "auto: there is one core")
    if suite and suite.quick:
        return Choice("dummy", f"auto: {suite.name} envs step too quickly to gain from workers")
    return Choice("subproc", f"auto: {config.vecenv.n_envs} envs can share {cores} cores")


def _reason_for_workers(config: Config, learner: RoleRequest, envs: RoleRequest) -> str | None:
    two_cards = learner.gpu and envs.gpu
    if learner.gpu != envs.gpu and (two_cards or "cpu" in (learner.asked, envs.asked)):
        return "the learner and the envs are on different devices"
    keys = ("step_timeout", "restarts", *(() if config.vecenv.batched else ["workers"]))
    return next((f"vecenv.{key} is set" for key in keys if getattr(config.vecenv, key)), None)


def _choices(config: Config, vecenv: Choice) -> dict[str, Choice]:
    policy = Choice(config.policy.name, "as set")
    if config.policy.name == "lstm":
        policy = Choice("lstm", f"as asked, with {config.algo.target}")
    elif config.policy.name == "auto":
        policy = Choice("", "auto: from the observation space")  # the setup has its value
    choices = {"vecenv": vecenv, "policy": policy, "preset": _preset(config)}
    return choices | ({"updates": updates} if (updates := _updates(config)) else {})


def _preset(config: Config) -> Choice:
    preset, subject = config.preset, f"{config.algo.name} on {config.env.id}"
    if preset.source:
        return Choice(
            preset.name if preset.name in ("tuned", "rsl_rl") else "file",
            f"for {subject}, from {preset.source}",
        )
    if isinstance(config.algo, Custom):
        return Choice("none", f"the defaults are those of {config.algo.class_}")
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


def _warnings(
    processes: Sequence[ProcessPlan],
    envs: RoleRequest,
    inventory: Inventory,
    allocation: Allocation,
) -> Iterator[str]:
    if processes[0].envs and processes[0].gpu and envs.asked == "cpu":
        yield (
            "With vecenv=dummy the envs live in the learner's process and see its GPU, although "
            "they were put on the CPU. vecenv=subproc hides it from them."
        )
    for gpu in allocation.gpus:
        if inventory.is_exclusive(gpu):
            sharers = sum(process.gpu == gpu for process in processes)
            yield (
                f"{gpu} is in exclusive mode: only one process can hold a context on it, and "
                f"{sharers} of this run will see it."
            )
        if gpu in allocation.shared:
            yield f"This run shares {allocation.shared[gpu]}."
