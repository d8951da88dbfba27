"""`evaluate`: score a run's policy, every run of a sweep, or any SB3 file, over whole episodes."""

import json
import logging
import statistics
from typing import Any

from .. import terminal
from ..metric_names import EVAL_RETURN
from ..reports.statistics import interval, mean
from ..stored.evaluations import Evaluation, keep_evaluation, model_checksum
from ..stored.folder import now
from ..stored.journal import JOURNAL
from ..stored.latest import resolve_folder
from ..stored.replacing import free_name
from .evaluate_sweep import cut_mark, evaluate_sweep
from .saved_policy import SavedPolicy, loaded, policy_parser, read_request

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    """Run the command."""
    what = "a run's folder or its best/, a sweep's folder, or an SB3 zip (with env=...)"
    parser = policy_parser("evaluate", __doc__, what, resolve_folder)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)
    with terminal.reserved_output(args.json) as output:
        if (args.run / JOURNAL).exists():
            evaluate_sweep(args.run, args.overrides, output if args.json else None)
            return
        result = _evaluate(read_request(args.run, args.overrides))
        if args.json:
            print(json.dumps(result, indent=2), file=output)
        else:
            log.info("%s", _table(result))


def _evaluate(request: SavedPolicy) -> dict[str, Any]:
    config, name = request.config, request.model.removesuffix(".zip")
    name = f"model-{name}" if name.isdecimal() else name  # training's videos have those names
    video = free_name(request.run / f"videos/{name}.mp4") if config.eval.video else None
    checksum = model_checksum(request.run, request.model)  # now, since the run may be training
    with loaded(request) as (saved, pool, placement):
        from ..evaluation.episodes import EvaluationEnvs, summarise

        envs = EvaluationEnvs(config, pool, own_run=request.in_run)
        episodes = envs.play(saved.policy, saved.interface, video=video)
    returns = [float(episode.reward) for episode in episodes]
    summary = summarise(episodes, saved.saw_success and (request.own_env or not request.in_run))
    if request.model in ("last", "best"):
        facts = request.model, checksum, config.seed, request.unseen, request.changes
        try:
            keep_evaluation(
                request.run, Evaluation(*facts, summary, returns, now(), request.code_hash)
            )
        except OSError as error:
            log.warning("The score cannot be kept in %s: %s.", request.run, error.strerror)
    return {
        "format": 1,
        "model": request.model,
        "unseen": request.unseen,
        "mean_return": summary[EVAL_RETURN],
        "std_return": summary["eval/std_reward"],
        "interval": interval(returns, mean),
        "success_rate": summary.get("eval/success_rate"),
        "capped_episodes": summary["eval/capped_episodes"],
        "info": {k.split("/", 2)[2]: v for k, v in summary.items() if k.startswith("eval/info/")},
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
        "seeds": [episode.seed for episode in episodes],
        "video": video and str(video),
        "plan": placement.as_json(),
    }


def _table(result: dict[str, Any]) -> str:
    rows = [
        ("policy", f"{result['model']}, over {len(result['returns'])} episode(s)"),
        ("return", f"{result['mean_return']:.6g} +/- {result['std_return']:.3g}{cut_mark(result)}"),
        (
            "95% interval",
            "{:.6g} to {:.6g}".format(*result["interval"]) if result["interval"] else "",
        ),
        ("length", f"{statistics.fmean(result['lengths']):.6g}"),
        ("success rate", "" if result["success_rate"] is None else f"{result['success_rate']:.0%}"),
        ("cut at eval.max_steps", str(result["capped_episodes"])),
        *((name, f"{value:.6g}") for name, value in result["info"].items()),
        ("video", result["video"]),
    ]
    return terminal.columns(row for row in rows if row[1])
