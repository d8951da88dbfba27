"""Run folders that are written, not trained."""

import functools
import itertools
import json

from omegaconf import OmegaConf

from berth.config.presets import default_values
from berth.config.resume_overrides import overridden
from berth.config.schema import laid_over
from berth.hydra_adapter.presets import tuned_preset
from berth.reports.report import make_report
from berth.reports.scoring import Scoring
from berth.stored.typed_json import to_json

POLE, SWING = "CartPole-v1", "Pendulum-v1"


class WrittenRuns:
    """Call it to add a run for each score, with seeds from `seed` upward."""

    def __init__(self, top):
        self.top = top
        self._numbers = itertools.count()

    def __call__(
        self, env, scores, algo="ppo", changes=(), seed=0, preset="tuned", rows=None, **record
    ):
        for own, score in enumerate(scores, seed):
            (folder := self.top / str(next(self._numbers))).mkdir()
            config = config_of(env, own, algo, changes, preset)
            (folder / "config.json").write_text(to_json({"format": 1, "config": config}))
            said = {"status": "finished", "eval_return": score, "started": folder.name, **record}
            (folder / "run.json").write_text(json.dumps(said))
            logged = _usual_rows(score) if rows is None else rows
            (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, logged)))
        return folder

    def report(self, scoring=None, **more):
        return make_report([self.top], scoring or Scoring(), **more)


def config_of(env, seed, algo="ppo", changes=(), preset="tuned"):
    typed = {"env.id": env, "seed": seed, "preset.name": preset, **dict(changes)}
    return overridden(json.loads(_preset(env, algo, preset)), typed)


def groups(report):
    return {g.label: list(g.scores) for section in report.sections for g in section.groups}


@functools.cache
def _preset(env, algo, preset):
    tuned = tuned_preset(algo, env) if preset == "tuned" else None
    values = OmegaConf.to_container(tuned) if tuned else {}
    return json.dumps(laid_over(default_values(algo), values))


def _usual_rows(score):
    return [
        {"timesteps": 100 * n, "eval/mean_reward": value, "eval/success_rate": n / 4}
        | {"cost": 10 - value, "time/fps": 10, "time/time_elapsed": 10 * n}
        for n, value in enumerate([0, 2 * score, score], 1)
    ]
