"""`evaluate`: score a saved policy over whole episodes, and record it with video=true."""

import json
import logging
import statistics
from typing import Any

from .. import terminal
from ..reports.statistics import interval, mean
from ..runs.metrics import EVAL_RETURN
from .saved_policy import SavedPolicy, loaded, policy_parser, read_request

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = policy_parser("evaluate", __doc__)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)
    with terminal.reserved_output(args.json) as output:
        result = _evaluate(read_request(args.run, args.overrides))
        if args.json:
            print(json.dumps(result, indent=2), file=output)
        else:
            log.info("%s", _table(result))


def _evaluate(request: SavedPolicy) -> dict[str, Any]:
    video = request.run / f"videos/{request.model}.mp4" if request.config.eval.video else None
    with loaded(request) as (policy, pool, placement):
        from ..evaluation.episodes import EvaluationEnvs, summarise

        episodes = EvaluationEnvs(request.config, pool).play(*policy, video=video)
    returns, summary = [episode.reward for episode in episodes], summarise(episodes)
    return {
        "format": 1,
        "model": request.model,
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
        ("return", f"{result['mean_return']:.6g} +/- {result['std_return']:.3g}"),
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
