"""What can be checked of the image, the Kubernetes Job and the requirements without a build."""

import json
import re
from pathlib import PurePosixPath

import pytest
import yaml
from packaging.requirements import Requirement

from berth.errors import RequestError
from tests.manual import commands
from tests.running import ROOT


def test_the_manuals_docker_commands_leave_results_on_the_host(tmp_path):
    declared = re.findall(r"(?m)^VOLUME (.*)", (ROOT / "Dockerfile").read_text())
    volumes = [PurePosixPath(path) for line in declared for path in json.loads(line)]
    assert not [path for path in volumes if path.is_relative_to("/work")]
    runs = [c for c in commands("clusters.md", tmp_path) if c[:2] == ["docker", "run"]]
    training = [words for words in runs if "doctor" not in words]
    assert training
    for words in training:
        assert words[words.index("--user") + 1] == "$(id -u):$(id -g)"
        assert "$PWD:/work" in words


def test_the_kubernetes_job_is_tried_again_after_a_nodes_fault():
    job = yaml.safe_load((ROOT / "docs/examples/job.yaml").read_text())["spec"]
    assert job["backoffLimit"] > 0
    fatal = [rule for rule in job["podFailurePolicy"]["rules"] if rule["action"] == "FailJob"]
    assert not [rule for rule in fatal if RequestError.exit_code in rule["onExitCodes"]["values"]]


def test_the_extras_ask_for_what_works():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for extra in project["optional-dependencies"].values() for line in extra]
    wanted = {requirement.name: requirement for requirement in map(Requirement, lines)}
    marker = wanted["envpool"].marker
    assert [marker.evaluate({"python_version": v}) for v in ("3.10", "3.11")] == [False, True]
    assert list(wanted["onnxscript"].specifier.filter(["0.5.0", "0.7.2"])) == ["0.7.2"]
