"""Tell the ``3:`` with which ``srun --label`` starts a task's lines from a script's own counter."""

from __future__ import annotations

from mlfleet.testjobs.judge.metrics.printed import MAX_RANKS, Page


class LeadingNumbers:
    """The numbers that start the lines of one log."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._before: int | None = None
        self._went_down = self._repeated = self._has_other_lines = False

    def read(self, page: Page) -> None:
        for now in page.leading_numbers:
            if now is None:
                self._has_other_lines = True
            elif len(self._seen) <= MAX_RANKS:
                self._went_down |= self._before is not None and now < self._before
                self._repeated |= now == self._before
                self._seen.add(now)
            self._before = now

    @property
    def may_be_tasks(self) -> bool:
        """Tasks are numbered from 0, and tag every line. A counter rises, or begins again after a heading."""
        is_whole = 1 < len(self._seen) <= MAX_RANKS and max(self._seen) < len(self._seen)
        return is_whole and (self._went_down or (self._repeated and not self._has_other_lines))
