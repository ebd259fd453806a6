"""Decodes a whole data set, and says what is in it and what is wrong. No TensorFlow is loaded."""

from tfrobust.audit.progress import progress_bar
from tfrobust.audit.report import AuditReport, FindingGroup, group_findings
from tfrobust.audit.run import audit_dataset
from tfrobust.audit.sources.source import ClassCount

__all__ = [
    "AuditReport",
    "ClassCount",
    "FindingGroup",
    "audit_dataset",
    "group_findings",
    "progress_bar",
]
