"""The report of ``mmext test`` on where a model goes wrong."""

from .during_test import check_error_settings, reporting_errors

__all__ = ["check_error_settings", "reporting_errors"]
