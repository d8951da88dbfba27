"""`export`: write RUN/policy.onnx, which takes an env's observations and gives its actions."""

import logging
from dataclasses import replace

from app.commands import saved
from app.errors import RequestError, check_extra
from app.runs.atomic import atomic_files

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    args = saved.argument_parser("export", __doc__).parse_intermixed_args(arguments)
    check_extra("export", "export", "onnx", "onnxruntime", "onnxscript")
    request = saved.read_request(args.run, args.overrides)
    config = request.config
    if config.algo.name == "ppo_lstm":
        raise RequestError("A recurrent policy (ppo_lstm) cannot be exported. Use its model.zip.")
    # The graph is the same wherever it is traced, and is checked on the CPU.
    request = replace(request, config=replace(config, device=replace(config.device, learner="cpu")))
    with saved.running(request) as (plan, pool):
        from app.evaluation.export import export
        from app.evaluation.saved import load_saved

        policy = load_saved(request.run, request.model, request.config, plan.learner)
        graph, description = export(request.config, pool, *policy)
    path = request.run / "policy.onnx"
    with atomic_files(path) as [file]:
        file.write(graph)
    log.info("%s\nWrote the %s policy to %s", description, request.model, path)
