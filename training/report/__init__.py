"""A run's one-page HTML report and its list of mistakes, about the checkpoint that it kept."""

from bplat.training.report.page import MISTAKES_FILE, write_run_report

__all__ = ["MISTAKES_FILE", "write_run_report"]
