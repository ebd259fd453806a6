import copy
import json

import pytest

from tfrobust.faults import (
    Accountant,
    Fault,
    FaultLog,
    FaultPolicy,
    SampleId,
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
    account = quiet(policy).account("training", total)
    stopped_at = None
    try:
        for n in range(200):
            account.drop(SampleId("a.png", n), FAULT, n * stride)
    except TooManyFaults as stop:
        stopped_at = len(stop.faults)
    assert stopped_at == stops_at


def quiet(policy=None, **options):
    return Accountant(policy, FaultLog(echo=False), **options)


def test_bad_sample_counts_once_however_many_epochs_meet_it():
    accountant = quiet()
    account = accountant.account("training", 12)
    for _ in range(200):
        account.drop(SampleId("a.png"), FAULT, 3)
    assert (len(accountant.faults), account.dropped) == (1, 200)


def test_a_sample_is_named_again_only_when_it_fails_at_another_stage():
    accountant, resumed = quiet(), quiet()
    accountant.account("training", 12).drop(SampleId("a.png"), FAULT)
    resumed.set_state(json.loads(json.dumps(accountant.get_state())))
    for code, stage in ("empty", "decode"), ("non_finite", "step"), ("spike", "step"):
        resumed.account("training").drop(
            SampleId("a.png"), Fault(code=code, stage=stage, message="")
        )
    assert [fault.code for fault in resumed.faults] == ["truncated", "non_finite"]


def test_a_sample_that_is_used_again_no_longer_counts():
    accountant = quiet()
    account = accountant.account("training", 40)
    for n in range(40):
        sample = SampleId("a.png", n)
        account.drop(sample, FAULT)
        account.clear([sample].copy)
    assert [fault.item for fault in accountant.faults] == list(range(40))


def test_a_fault_keeps_the_file_that_it_blames():
    accountant = quiet()
    accountant.account("training").drop(SampleId("image.tif", 7, ("a.png",)), FAULT)
    (fault,) = accountant.faults
    assert (fault.path, fault.item, fault.related) == ("a.png", 7, ("image.tif",))


def test_training_and_validation_number_their_own_samples():
    accountant = quiet()
    for name in ("training", "validation"):
        fault = Fault(code="input_error", stage="read", message="no such key")
        accountant.account(name).drop(SampleId(None, 3), fault)
    assert [fault.item for fault in accountant.faults] == [3, 3]


def test_the_counts_go_on_from_a_stored_state():
    first, second = quiet(), quiet()
    for n in range(9):
        first.account("training", 20).drop(SampleId("a.png", n), FAULT)
    second.set_state(json.loads(json.dumps(first.get_state())))
    second.account("training", 20).drop(SampleId("a.png", 8), FAULT)
    with pytest.raises(TooManyFaults, match="10 of 20 samples"):
        second.account("training").drop(SampleId("a.png", 9), FAULT)


def test_workers_that_divide_a_set_count_its_bad_samples_together():
    workers = [quiet(worker=index) for index in range(2)]
    with pytest.raises(TooManyFaults, match="10 of 20 samples"):
        for n in range(10):
            account = workers[n % 2].account("training", 20)
            account.is_shared = True
            account.drop(SampleId("a.png", n), FAULT)
            for state in workers[n % 2].news():
                workers[1 - n % 2].set_state(state)


def test_steps_are_judged_on_the_last_hundred():
    accountant = quiet()
    for _ in range(2):
        for _ in range(100):
            accountant.step_passed()
        for _ in range(25):
            accountant.step_failed(FAULT)
    with pytest.raises(TooManyFaults) as stop:
        accountant.step_failed(FAULT)
    message = str(stop.value)
    assert "26 of 100 steps (26%)" in message and "26 are truncated" in message
    assert message.endswith(remedy_for("truncated"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_fault_fraction", 25),
        ("max_fault_fraction", float("nan")),
        ("max_consecutive", -1),
        ("spike_factor", 0.5),
        ("max_rewinds", -1),
        ("outage_seconds", -1),
    ],
)
def test_senseless_limit_is_refused(name, value):
    with pytest.raises(UsageError, match=name):
        FaultPolicy(**{name: value})


def test_error_keeps_its_faults_when_copied():
    error = copy.deepcopy(TooManyFaults("Stopped", [FAULT]))
    assert (str(error), error.faults) == ("Stopped", [FAULT])
