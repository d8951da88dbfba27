"""`doctor`: check this node, and prove placement on each GPU."""

import argparse
import itertools
import json
import logging
import platform
from dataclasses import asdict

from .. import terminal
from ..devices.inventory import take_inventory
from ..doctor.checks import describe_gpus, examine
from ..doctor.trials import try_devices
from ..errors import BerthError
from ..stored.folder import versions
from . import train

log = logging.getLogger(__name__)

_HEADER = ("device", "nvidia-smi", "CUDA", "EGL", "name", "memory", "mode", "UUID")


def main(arguments: list[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="berth doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="for a bug report")
    as_json = parser.parse_args(arguments).json
    with terminal.reserved_output(as_json) as output:
        inventory, installed, findings = take_inventory(), versions(), []
        log.info("%s\n", ", ".join(f"{name} {version}" for name, version in installed.items()))
        if cards := describe_gpus(inventory):
            rows = (
                ["-" if cell is None else str(cell) for cell in card.values()] for card in cards
            )
            log.info("%s\n", terminal.columns([_HEADER, *rows]))
        checks = (examine(inventory, cards), try_devices(inventory, train.main))
        for finding in itertools.chain(*checks):
            findings.append(finding)
            log.info("%-8s %s: %s", finding.verdict, finding.subject, finding.found)
            if finding.remedy:
                log.info("%-8s %s", "", finding.remedy)
        if as_json:
            system = {"format": 1, "platform": platform.platform(), "versions": installed}
            document = {**system, "gpus": cards, "findings": list(map(asdict, findings))}
            print(json.dumps(document, indent=2), file=output)
    if problems := [finding.subject for finding in findings if finding.verdict == "problem"]:
        raise BerthError(f"{len(problems)} problem(s): {'; '.join(problems)}.")
