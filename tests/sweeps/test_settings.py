"""What a scheduler's launcher refuses before it submits anything."""

import pytest
import yaml

from berth.errors import RequestError
from berth.sweeps.executors import open_executor
from tests.running import ROOT

SLURM = yaml.safe_load((ROOT / "conf/hydra/launcher/slurm.yaml").read_text())


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [(2, 120), ("1:30", 90), ("1:00:05", 3605), ("0-2", 7200), ("0-0:3", 180), ("0-0:0:9", 9)],
)
def test_a_time_limit_within_the_signals_lead_is_refused(limit, seconds):
    values = SLURM | {"additional_parameters": {"time": limit}}
    open_executor(values | {"signal_delay_s": seconds - 1})
    with pytest.raises(RequestError, match=f"additional_parameters.time gives a job {seconds} s"):
        open_executor(values | {"signal_delay_s": seconds})


@pytest.mark.parametrize("unlimited", [0, "UNLIMITED"])
def test_timeout_min_is_the_limit_unless_sbatchs_own_option_is_given(unlimited):
    short = SLURM | {"timeout_min": 2}
    with pytest.raises(RequestError, match=r"timeout_min gives a job 120 .*signal_delay_s"):
        open_executor(short)
    open_executor(short | {"additional_parameters": {"time": unlimited}})
