from __future__ import annotations

from typing import ClassVar

from ..core import Hook, Run


class Baseline(Hook):
    """Changes nothing. `compare` attaches it to get the run record of a trainer without other hooks."""

    reads_scales: ClassVar[bool] = False

    def finish(self, run: Run) -> None:
        run.count(self, "recorded runs")
