import pytest

from tests.reports.written_runs import WrittenRuns


@pytest.fixture
def runs(tmp_path):
    return WrittenRuns(tmp_path)
