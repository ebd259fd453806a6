"""Every kind of trouble in one run. `make bench-long` has the long form."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.soak.job import Job
from benchmarks.soak.scheduler import Scheduler
from tfrobust import FaultLog

SIZES = {"samples": 96, "side": 8, "filters": 2, "batch_size": 8, "epochs": 7}


@pytest.mark.slow
def test_a_soaked_run_ends_as_one_that_met_only_the_bad_samples(tmp_path):
    job = Job(seed=1, checkpoint_every=3, pause=0.03, **SIZES)
    data, calm, soaked = (tmp_path / name for name in ("data", "calm", "soaked"))
    job.write_data(data)
    Scheduler(job, data, calm).soak(())

    scheduler = Scheduler(job, data, soaked)
    scheduler.soak()

    np.testing.assert_array_equal(np.load(soaked / "weights.npy"), np.load(calm / "weights.npy"))
    faults = list(FaultLog(soaked / "faults.jsonl"))
    errors = [(int(Path(f.path).stem), f.code) for f in faults if f.severity == "error"]
    assert sorted(errors) == sorted(job.bad.items())
    warnings = [fault.code for fault in faults if fault.severity == "warning"]
    assert sorted(warnings) == ["checkpoint_damaged", "outage"]
    assert len({worker for _, worker, _ in scheduler.steps}) == 4
    said = "".join(scheduler.said)
    assert "and saved. Run it again" in said and "as SIGUSR1 asked" in said
