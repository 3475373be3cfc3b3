import pytest

from curvopt.bench.reports.report import Report


@pytest.fixture
def report(tmp_path):
    return Report(tmp_path)
