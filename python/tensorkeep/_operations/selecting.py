"""The `select` option of `diff` and `inspect`, which picks names as that of `convert` does."""

from __future__ import annotations

from collections.abc import Collection

from tensorkeep._errors import MismatchError, first_few
from tensorkeep._operations.editing import Filter
from tensorkeep._operations.editing import Selection as Selection


class Selector:
    """With no selection, it picks every name."""

    def __init__(self, select: Selection | None) -> None:
        self._filter = None if select is None else Filter("select", select)

    def among(self, known: Collection[str]) -> Collection[str]:
        return known if self._filter is None else self._filter.among(known)

    def some_among(self, known: Collection[str]) -> Collection[str]:
        """Fails if a pattern picks nothing, so that a typing error does not pass for a result."""
        chosen = self.among(known)
        if self._filter is not None and (self._filter.unmatched or not chosen):
            patterns = ", ".join(map(repr, self._filter.unmatched)) or "the selection"
            examples = first_few(list(map(repr, known)), ", ") or "none"
            raise MismatchError(f"no name matches {patterns}; the names are {examples}")
        return chosen
