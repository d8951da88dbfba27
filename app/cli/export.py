"""`export`: write RUN/policy.onnx, which takes an env's observations and gives its actions."""

import logging
from dataclasses import replace

from ..errors import RequestError, check_extra
from ..runs.atomic import atomic_files
from ..runs.replacing import check_replaceable
from .saved_policy import loaded, policy_parser, read_request

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = policy_parser("export", __doc__, "a run's folder, or its best/")
    args = parser.parse_intermixed_args(arguments)
    check_extra("export", "export", "onnx", "onnxruntime", "onnxscript")
    request = read_request(args.run, args.overrides)
    if request.file:
        raise RequestError(f"{request.file} is not a run's own model. Give a run's folder.")
    config = request.config
    if config.algo.recurrent:
        raise RequestError(
            f"A recurrent policy ({config.algo.name}) cannot be exported. Use its model.zip."
        )
    check_replaceable(path := request.run / "policy.onnx")
    # The graph is the same wherever it is traced, and is checked on the CPU.
    request = replace(request, config=replace(config, device=replace(config.device, learner="cpu")))
    with loaded(request) as (policy, pool, _):
        from ..evaluation.onnx_export import export

        graph, description = export(request.config, pool, *policy)
    with atomic_files(path) as [file]:
        file.write(graph)
    log.info("%s\nWrote the %s policy to %s", description, request.model, path)
