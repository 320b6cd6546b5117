"""One self-contained page, drawn from the records in a run's log folder."""

from .writing import ReportResult, make_report, write_report

__all__ = ["ReportResult", "make_report", "write_report"]
