"""The doubles keep the contracts that tests/real_simulators holds the real simulators to."""

import my_simulators
import pytest

from tests.simulators import contracts


class TestRough(contracts.WithTerrain):
    @pytest.fixture
    def env(self):
        return my_simulators.Rough()


class TestManiSkill(contracts.ManiSkills):
    @pytest.fixture
    def env(self):
        return my_simulators.ManiSkill()


class TestRslRl(contracts.RslRls):
    @pytest.fixture
    def env(self):
        return my_simulators.RslRl()
