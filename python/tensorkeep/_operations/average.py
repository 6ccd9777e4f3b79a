"""The weighted mean of several checkpoints."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorkeep._errors import CheckpointError
from tensorkeep._operations.conversion import Conversion
from tensorkeep._operations.editing import Renaming, Selection
from tensorkeep._operations.files import Source, Target
from tensorkeep._operations.formats import NumpyAs, WritableFormat
from tensorkeep._operations.locations import OptionsOfTwo, Path, is_path
from tensorkeep._operations.means import Means
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._pickling.trust import Trusted


def average(
    sources: Iterable[Source],
    target: Target,
    weights: Iterable[float] | None = None,
    *,
    dtype: Any = None,
    prefix: str = "",
    select: Selection | None = None,
    exclude: Selection | None = None,
    rename: Renaming | None = None,
    keep_dtype: Selection | None = None,
    drop_non_tensors: bool = False,
    max_shard_size: int | str | None = None,
    format: WritableFormat | None = None,
    transforms: Sequence[Any] = (),
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    numpy_as: NumpyAs = "numpy",
    storage_options: OptionsOfTwo = None,
    base: Path | None = None,
    source_base: Path | None = None,
) -> None:
    """Writes the mean of the sources' floating-point tensors, and all else from the last source.

    It streams, sums in float64, and rounds to the tensors' own dtype or to `dtype`. `weights` has
    a number for each source, and is scaled to add up to 1. Sources whose tensors differ in their
    names or shapes raise `MismatchError`. The other options are those of `convert`, and apply to
    every source.
    """
    Average(**locals()).run()


class Average(Conversion):
    """A conversion of the last source, with means in place of its tensors."""

    _replaces_values = True

    def __init__(
        self,
        sources: Iterable[Source],
        target: Target,
        weights: Iterable[float] | None = None,
        **options: Any,
    ) -> None:
        is_one = isinstance(sources, bytes | bytearray | memoryview) or hasattr(sources, "read")
        if is_one or is_path(sources):
            raise TypeError("sources must be a list of checkpoints, not a single one")
        if isinstance(sources, set | frozenset):
            raise TypeError("sources must be a list, not a set: their order matters")
        if not (listed := list(sources)):
            raise ValueError("there is no source to average")
        shares = _shares([1] * len(listed) if weights is None else list(weights), len(listed))
        super().__init__(listed, target, **options)
        self._means = Means(shares, self._cast)

    def _tensors_of(self, checkpoint: Checkpoint) -> dict[str, Any]:
        tensors = self._edits.chosen_in(checkpoint)
        self._means.begin(checkpoint._name, tensors)
        for index in range(len(self._sources) - 1):
            with self._open(index) as other, other._blaming():
                self._means.add_source(self._edits.chosen_in(other))
        has_changed = self._means.untie_in(checkpoint.tree)
        return self._edits.chosen_in(checkpoint) if has_changed else tensors

    def _change_values(self, tensors: dict[str, Any]) -> None:
        self._means.replace(tensors)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if name := self._means.name_blamed_by(error):
                error.tensor = self._edits.source_name(name)
            raise


def _shares(weights: list[Any], count: int) -> list[float]:
    if len(weights) != count:
        raise ValueError(f"there are {len(weights)} weights for {count} sources")
    for weight in weights:
        if not hasattr(weight, "__float__"):
            raise TypeError(f"weights must be numbers, not {type(weight).__name__}")
    given = [float(weight) for weight in weights]
    if not all(0 <= weight < math.inf for weight in given) or not any(given):
        raise ValueError(f"weights must be finite, not negative and not all zero: {given}")
    # Dividing by a power of two is exact, and keeps the sum finite.
    exponent = math.frexp(max(given))[1]
    scaled = [math.ldexp(weight, -exponent) for weight in given]
    total = math.fsum(scaled)
    return [weight / total for weight in scaled]
