"""`export`: write RUN/policy.onnx, which takes an env's observations and gives its actions.

If wrappers change those, add wrappers=inside to have them in the graph, or wrappers=outside.
"""

import logging
from dataclasses import replace

from ..errors import RequestError, check_extra
from ..hydra_adapter.overrides import parse_overrides
from ..stored.atomic import atomic_files
from ..stored.latest import resolve_run
from ..stored.replacing import check_replaceable
from .saved_policy import loaded, policy_parser, read_request

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = policy_parser("export", __doc__, "a run's folder, or its best/", resolve_run)
    args = parser.parse_intermixed_args(arguments)
    asked = [each for each in args.overrides if "wrappers" in parse_overrides([each])]
    wrappers = str(parse_overrides(asked)["wrappers"]).lower() if asked else None
    check_extra("export", "export", "onnx", "onnxruntime", "onnxscript")
    request = read_request(args.run, [each for each in args.overrides if each not in asked])
    if request.file:
        raise RequestError(f"{request.file} is not a run's own model. Give a run's folder.")
    config = request.config
    check_replaceable(path := request.run / "policy.onnx")
    # The graph is the same wherever it is traced, and is checked on the CPU.
    config = replace(config, device=replace(config.device, learner="cpu"))
    if wrappers == "inside" and not config.vecenv.batched:  # they are taken off an env in here
        one = replace(config.vecenv, name="dummy", n_envs=1, workers=None, step_timeout=None)
        config = replace(config, vecenv=one)
    with loaded(replace(request, config=config)) as (saved, pool, _):
        from ..evaluation.onnx_export import export

        graph, description = export(config, pool, saved, wrappers)
    with atomic_files(path) as [file]:
        file.write(graph)
    log.info("%s\nWrote the %s policy to %s", description, request.model, path)
