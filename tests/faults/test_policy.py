import copy

import pytest

from tfrobust.faults import (
    Fault,
    FaultPolicy,
    SampleTally,
    StepTally,
    TooManyFaults,
    UsageError,
    remedy_for,
)

FAULT = Fault(code="truncated", stage="decode", path="a.png", message="cut short")


@pytest.mark.parametrize(
    ("policy", "total", "stride", "stops_at"),
    [
        (FaultPolicy(), 400, 2, 101),
        (FaultPolicy(), 20, 2, 10),
        (FaultPolicy(), None, 2, 26),
        (FaultPolicy(), None, 5, None),
        (FaultPolicy(max_fault_fraction=0), 400, 2, 1),
        (FaultPolicy(max_consecutive=3), 9000, 1, 4),
        (FaultPolicy(max_consecutive=3), 9000, 2, None),
    ],
)
def test_number_of_bad_samples_that_stops_a_run(policy, total, stride, stops_at):
    tally = SampleTally(policy, total)
    stops = (n + 1 for n in range(200) if tally.failed(n, FAULT, n * stride))
    assert next(stops, None) == stops_at


def test_bad_sample_counts_once_however_many_epochs_meet_it():
    tally = SampleTally(FaultPolicy(), 12)
    assert not any(tally.failed("a.png", FAULT, 3) for _ in range(200))


def test_steps_are_judged_on_the_last_hundred():
    tally = StepTally(FaultPolicy())
    for _ in range(2):
        for _ in range(100):
            tally.passed()
        assert not any(tally.failed(FAULT) for _ in range(25))
    message = tally.failed(FAULT)
    assert "26 of 100 steps (26%)" in message and "26 are truncated" in message
    assert message.endswith(remedy_for("truncated"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_fault_fraction", 25), ("max_fault_fraction", float("nan")), ("max_consecutive", -1)],
)
def test_senseless_limit_is_refused(name, value):
    with pytest.raises(UsageError, match=name):
        FaultPolicy(**{name: value})


def test_error_keeps_its_faults_when_copied():
    error = copy.deepcopy(TooManyFaults("Stopped", [FAULT]))
    assert (str(error), error.faults) == ("Stopped", [FAULT])
