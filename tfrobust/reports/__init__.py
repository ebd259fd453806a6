"""Pictures and self-contained HTML pages. Nothing here loads TensorFlow."""

from tfrobust.reports.audit_page import audit_page
from tfrobust.reports.pages import render

__all__ = ["audit_page", "render"]
