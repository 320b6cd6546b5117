"""One self-contained page, drawn from the records in a run's log folder."""

from .writing import ReportResult, write_report

__all__ = ["ReportResult", "write_report"]
