"""Restores one step on one rank: `survey` the state, `prepare` a plan, and `apply` it."""

from __future__ import annotations

import sys
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkeep._errors import CheckpointError, MismatchError, first_few, printable, warn
from tensorkeep._forks import without_collection
from tensorkeep._frameworks.generators import restore_globals
from tensorkeep._training import file_reading
from tensorkeep._training.file_reading import Contents
from tensorkeep._training.pytree_fitting import Fitting
from tensorkeep._training.restore import Restoration
from tensorkeep.metrics._library import report_if_checksum

if TYPE_CHECKING:
    from tensorkeep._training.live import Templates
    from tensorkeep._training.ranks import Ranks


def survey(state: Mapping[Any, Any], ranks: Ranks) -> Templates | None:
    """Lists the live tensors. All ranks call it together, since `state_dict()` may communicate.

    A single rank has no one to keep in step with, so `prepare` lists them if the step needs it.
    """
    if ranks.size == 1:
        return None
    from tensorkeep._training import live

    return live.templates_of(state)


class Plan:
    """A restore that has passed every check and has changed nothing yet."""

    def __init__(
        self,
        name: str,
        restoration: Restoration,
        generators: dict[str, Any],
        warning: str | None,
        fitting: Fitting | None,
    ) -> None:
        self._name = name
        self._restoration = restoration
        self.is_patch = restoration.is_patch
        self._generators = generators
        self._warning = warning
        self._fitting = fitting

    def apply(self) -> None:
        """Changes the state and the global generators."""
        if self._warning:
            warn(self._warning)
        if self._fitting:
            self._fitting.apply()
        try:
            self._restoration.apply()
        except CheckpointError as error:
            error.file = error.file or self._name
            error.add_note("The step had passed its checks, so the state is partly restored.")
            raise
        restore_globals(self._generators)


@without_collection()
def prepare(
    source: Any,
    is_folder: bool,
    state: MutableMapping[Any, Any],
    templates: Templates | None,
    ranks: Ranks,
    *,
    strict: bool,
    generators: bool,
    step: int | None = None,
    patches: bool = False,
    in_torch_memory: bool = False,
    **options: Any,
) -> Plan:
    """Reads and checks the step. It neither communicates nor changes the state.

    `step` names it in a warning. With `patches`, tensors that hold a delta's base are patched.
    `in_torch_memory` is as for `Restoration`, and `options` are those of `Checkpoint`.
    """
    name = str(source)
    try:
        if is_folder or _is_whole_group(ranks):
            from tensorkeep._training import live, step_reading

            templates = templates or live.templates_of(state)
            if is_folder:
                contents = step_reading.read_folder(
                    source, state, templates, ranks, options, patches
                )
            else:
                contents = step_reading.read_file(source, state, templates, ranks, options)
        else:
            contents = Contents(1, *file_reading.read(source, lazily=True, **options), [], [], [])
        warning = _check_world_size(contents, ranks.size, strict, generators)
        own_states = templates.state_dicts if templates else {}
        entries, fitting = contents.entries, None
        if sys.modules.get("jax"):
            fitting = Fitting(state, entries, strict, options.get("trusted", ()))
            entries = fitting.entries
        restoration = Restoration(
            state, entries, strict, own_states, contents.left_out, patches, in_torch_memory
        )
    except CheckpointError as error:
        error.file = error.file or name
        report_if_checksum(error)
        raise
    subject = printable(name) if step is None else f"step {step}"
    saved_generators = contents.generators if generators else {}
    return Plan(name, restoration, saved_generators, warning and f"{subject} {warning}", fitting)


def _is_whole_group(ranks: Ranks) -> bool:
    """Whether the ranks are those of a process group, so that the state may be sharded."""
    group = sys.modules.get("torch.distributed")
    has_begun = group is not None and group.is_available() and group.is_initialized()
    return ranks.size > 1 or bool(group and has_begun and group.get_world_size() == 1)


def _check_world_size(contents: Contents, size: int, strict: bool, generators: bool) -> str | None:
    """Says what does not follow the step to another world size, or raises if that is weights."""
    if contents.world_size == size:
        return None
    sizes = f"saved by {contents.world_size} ranks and is restored by {size}"
    if strict and contents.essential:
        raise MismatchError(
            f"it was {sizes}, but {_listed(contents.essential)} holds weights together with "
            "state of single ranks; make that state an entry of its own, or pass strict=False "
            "to restore the other entries"
        )
    staying = [*map(repr, contents.left_out), *["the global generators"] * generators]
    notes = [f"State of single ranks is not restored: {', '.join(staying)}."] * bool(staying)
    if contents.from_rank_zero:
        notes.append(f"Buffers that differed are rank 0's: {_listed(contents.from_rank_zero)}.")
    return f"was {sizes}. {' '.join(notes)}" if notes else None


def _listed(names: Sequence[Any]) -> str:
    return first_few(list(map(repr, names)), ", ")
