"""The identity of a sample, the fault record, the log and the accountant.

Nothing here loads TensorFlow.
"""

from tfrobust.faults.accountant import Account, Accountant
from tfrobust.faults.bias import Outcome, biased_losses
from tfrobust.faults.errors import FaultError, TooManyFaults, UsageError
from tfrobust.faults.identity import SampleId, files_of
from tfrobust.faults.limits import commonest_cause
from tfrobust.faults.log import FaultLog, as_fault_log
from tfrobust.faults.policy import FaultPolicy
from tfrobust.faults.record import Fault, Severity, Stage, with_paths
from tfrobust.faults.remedies import remedy_for
from tfrobust.faults.text import counted, printable, say

__all__ = [
    "Account",
    "Accountant",
    "Fault",
    "FaultError",
    "FaultLog",
    "FaultPolicy",
    "Outcome",
    "SampleId",
    "Severity",
    "Stage",
    "TooManyFaults",
    "UsageError",
    "as_fault_log",
    "biased_losses",
    "commonest_cause",
    "counted",
    "files_of",
    "printable",
    "remedy_for",
    "say",
    "with_paths",
]
