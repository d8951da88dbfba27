import ast

import pytest

import berth
from tests.running import ROOT


def test_editors_see_each_lazy_name_where_it_really_is():
    source = ast.parse((ROOT / "app/__init__.py").read_text())
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom) and node.level]
    static = {alias.name: f"berth.{node.module}" for node in imports for alias in node.names}
    names = [*berth.__all__, "CrossQ", "MaskablePPO", "QRDQN", "RecurrentPPO", "TQC"]
    names += ["MaskableRecurrentPPO", "check_extra"]
    assert static == {name: getattr(berth, name).__module__ for name in names}
    assert set(berth.__all__) <= set(dir(berth))
    with pytest.raises(AttributeError):
        berth.TRPO  # noqa: B018
