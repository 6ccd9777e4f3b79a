"""A loader's position, and its stored form: torchdata's layout with one key of our own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tensorkeep.data._epochs import EPOCHS, LABEL, NEXT
from tensorkeep.data._plan import Epoch
from tensorkeep.data._randomness import States, from_json, to_json

KEY = "_tensorkeep"
# Beside `KEY`, since it holds the user's states, which need not be safe for JSON.
_START = "_tensorkeep_start"
# A state has version 2 only if a reader of version 1 would resume it wrongly. It then lists what
# it needs of a reader: OFFSET for a sampler's `offset`, and READ_SEED for that recorded draw.
VERSIONS = (1, 2)
OFFSET, READ_SEED = "offset", "read seed"


class StateMismatchError(ValueError, AssertionError):
    """A state does not fit the loader. It is an `AssertionError` too, which torchdata raises."""

    __module__ = "tensorkeep.data"


class SamplerState(NamedTuple):
    sampler: Any
    iterator: Any
    drawn: int
    ended: bool
    # The indices in the `drawn` batches. Only seeding="sample" counts them.
    count: int = 0  # type: ignore[assignment]


class FetcherState(NamedTuple):
    # The user's states come first in the pickle, where they do not move and make small deltas.
    dataset: Any = None
    iterator: Any = None
    # The dataset's iterator has stopped, perhaps in the middle of a batch.
    ended: bool = False
    # There is no further batch.
    exhausted: bool = False
    fetched: int = 0
    moments: Mapping[str, States] = {}
    # For a replay: the arguments of the fetches that lead from `dataset` to the position.
    reads: Sequence[tuple[Any, ...]] = ()
    generators: Mapping[str, Any] = {}

    @property
    def is_stateless(self) -> bool:
        return self.dataset is None and self.iterator is None


@dataclass(frozen=True)
class Position:
    epoch: Epoch
    num_workers: int
    iterable: bool
    sampler: SamplerState
    fetchers: Sequence[FetcherState]
    # Batches delivered when the two fields above were taken.
    step: int
    finished: bool
    # Samples delivered in the epoch, with those of `steps_since`.
    samples: int = 0
    last_worker: int = 0
    # Batches delivered and errors raised since then. A resume fetches them again and drops them.
    steps_since: int = 0
    errors_since: int = 0
    # Index batches past `sampler` that were delivered out of order, numbered from 1.
    ahead: frozenset[int] = frozenset()
    sampler_moments: Mapping[str, States] = field(default_factory=dict)
    # The present states of the generators that the caller gave to the loader and sampler.
    generators: States = field(default_factory=dict)
    fit: Mapping[str, Any] = field(default_factory=dict)
    from_torchdata: bool = False
    # Under `replay=True`, the earlier position that a map-style dataset is read again from.
    start: Position | None = None


def write(position: Position) -> dict[str, Any]:
    epoch, sampler = position.epoch, position.sampler

    def fetcher_fields(state: FetcherState) -> dict[str, Any]:
        fetcher = {"dataset_iter_state": state.iterator, "fetcher_ended": state.ended}
        return {
            "fetcher_state": fetcher if position.iterable else None,
            "dataset_state": state.dataset,
        }

    main = {
        "_index_sampler_state": sampler.sampler,
        "_sampler_iter_state": sampler.iterator,
        "_sampler_iter_yielded": sampler.drawn,
        "_IterableDataset_len_called": epoch.len_called,
        "_shared_seed": epoch.shared_seed,
    }
    if position.num_workers == 0:
        state = {**main, "_num_yielded": position.step, **fetcher_fields(position.fetchers[0])}
    else:
        main |= {"_num_workers": position.num_workers, "_base_seed": epoch.base_seed}
        snapshot = {
            "_snapshot_step": position.step,
            "_last_yielded_worker_id": position.last_worker,
            "_main_snapshot": main,
            "_worker_snapshots": {
                f"worker_{i}": {"worker_id": i, **fetcher_fields(fetcher)}
                for i, fetcher in enumerate(position.fetchers)
            },
        }
        state = {"_snapshot": snapshot, "_steps_since_snapshot": position.steps_since}
    state["_iterator_finished"] = position.finished
    state[KEY] = {
        "version": 1,
        "fit": dict(position.fit),
        "epoch": epoch.number,
        "seed": epoch.seed,
        "sampler_ended": sampler.ended,
        "ahead": sorted(position.ahead),
        "errors_since_snapshot": position.errors_since,
        "sampler_moments": to_json(dict(position.sampler_moments)),
        "generators": to_json(position.generators),
        "fetchers": [
            {
                "fetched": fetcher.fetched,
                "exhausted": fetcher.exhausted,
                "moments": to_json(dict(fetcher.moments)),
                "generators": to_json(dict(fetcher.generators)),
            }
            for fetcher in position.fetchers
        ],
    }
    if position.samples != _samples_if_full(position):
        state[KEY]["samples"] = position.samples
    if position.fit.get("seeding") == "sample":
        state[KEY]["indices_drawn"] = sampler.count
    if position.start is not None:
        state[_START] = write(position.start)
    needs = [OFFSET] * (OFFSET in distributed_state(sampler))
    needs += [READ_SEED] * any(READ_SEED in fetcher.moments for fetcher in position.fetchers)
    if needs:
        state[KEY] |= {"version": 2, "needs": needs}
    return state


def _samples_if_full(position: Position) -> int:
    batch_size: int = position.fit.get("batch size") or 1
    return (position.step + position.steps_since) * batch_size


def distributed_state(sampler: SamplerState) -> dict[str, Any]:
    """The state of a `StatefulDistributedSampler`, batched or not. Empty for other samplers."""
    state = sampler.sampler
    if isinstance(sampler.iterator, dict):
        state = sampler.iterator.get("sampler_state")
    is_ours = isinstance(state, dict) and state.keys() - {OFFSET} == {"yielded", "epoch"}
    return state if is_ours else {}


def read(state: Mapping[str, Any], next_epoch: Epoch, batch_size: int | None) -> Position:
    """The saved position. The other arguments supply what torchdata leaves out."""
    try:
        position = _read_torchdata(state, next_epoch)
        if _START in state:
            position = replace(position, start=read(state[_START], next_epoch, batch_size))
        if KEY in state:
            return _read_ours(state[KEY], position)
        batches = position.step + position.steps_since
        return replace(position, samples=batches * (batch_size or 1))
    except StateMismatchError:
        raise
    except KeyError as error:
        raise StateMismatchError(f"this is not a loader's state: it lacks {error}") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise StateMismatchError(f"this is not a loader's state: {error}") from error


def _count(value: Any) -> int:
    if int(value) != value or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return int(value)


def _read_torchdata(state: Mapping[str, Any], epoch: Epoch) -> Position:
    finished = bool(state["_iterator_finished"])
    if "_snapshot" in state:
        snapshot = state["_snapshot"]
        main = snapshot["_main_snapshot"]
        num_workers = _count(main["_num_workers"])
        workers = [snapshot["_worker_snapshots"][f"worker_{i}"] for i in range(num_workers)]
        step, steps_since = snapshot["_snapshot_step"], state["_steps_since_snapshot"]
        last_worker = snapshot["_last_yielded_worker_id"]
    else:
        main, num_workers, workers = state, 0, [state]
        step, steps_since, last_worker = state["_num_yielded"], 0, 0

    def read_fetcher(fields: Mapping[str, Any]) -> FetcherState:
        fetcher = fields["fetcher_state"] or {"dataset_iter_state": None, "fetcher_ended": False}
        return FetcherState(
            fields["dataset_state"],
            fetcher["dataset_iter_state"],
            ended=bool(fetcher["fetcher_ended"]),
            exhausted=finished and num_workers == 0,
            fetched=0 if num_workers else _count(step),
        )

    return Position(
        epoch._replace(
            len_called=main["_IterableDataset_len_called"],
            base_seed=main.get("_base_seed"),
            shared_seed=main["_shared_seed"],
        ),
        num_workers,
        iterable=workers[0]["fetcher_state"] is not None,
        sampler=SamplerState(
            main["_index_sampler_state"],
            main["_sampler_iter_state"],
            _count(main["_sampler_iter_yielded"]),
            ended=finished and num_workers == 0,
        ),
        fetchers=[read_fetcher(fields) for fields in workers],
        step=_count(step),
        finished=finished,
        last_worker=_count(last_worker),
        steps_since=_count(steps_since),
        from_torchdata=True,
    )


def _read_ours(ours: Mapping[str, Any], position: Position) -> Position:
    version = ours["version"]
    if version not in VERSIONS:
        raise StateMismatchError(
            f"the state has version {version!r}, and this tensorkeep reads up to {VERSIONS[-1]}"
        )
    if version == 2 and not set(ours.get("needs") or [None]) <= {OFFSET, READ_SEED}:
        raise StateMismatchError(
            f"the state has version 2, with needs that are unknown: {ours.get('needs')!r}"
        )
    position = replace(
        position,
        epoch=position.epoch._replace(number=_count(ours["epoch"]), seed=ours["seed"]),
        sampler=position.sampler._replace(
            ended=ours["sampler_ended"], count=_count(ours.get("indices_drawn", 0))
        ),
        fetchers=[
            fetcher._replace(
                fetched=_count(fields["fetched"]),
                exhausted=fields["exhausted"],
                moments=from_json(fields["moments"]),
                generators=from_json(fields["generators"]),
            )
            for fetcher, fields in zip(position.fetchers, ours["fetchers"], strict=True)
        ],
        errors_since=_count(ours["errors_since_snapshot"]),
        ahead=frozenset(map(_count, ours["ahead"])),
        sampler_moments=from_json(ours["sampler_moments"]),
        generators=from_json(ours["generators"]),
        fit=dict(ours["fit"]),
        from_torchdata=False,
    )
    return replace(position, samples=_count(ours.get("samples", _samples_if_full(position))))


def end_epoch(state: dict[str, Any]) -> None:
    """Edits a stored state so that it resumes at the start of the next epoch.

    The sampler's epoch moves on too, for callers that use `set_epoch` only after the workers have
    been given their indices. Anything that is not a loader's state is left alone.
    """
    if "_iterator_finished" not in state or state["_iterator_finished"]:
        return
    state["_iterator_finished"] = True
    main = state.get("_snapshot", {}).get("_main_snapshot", state)
    states = main.get("_index_sampler_state"), main.get("_sampler_iter_state")
    if sampler := distributed_state(SamplerState(*states, drawn=0, ended=False)):
        sampler["epoch"] += 1
    elif KEY in state and state[KEY]["fit"]["kind of dataset"] == "map-style":
        epochs = state[KEY]["sampler_moments"].get(EPOCHS, {})
        if used := [epoch for moment, epoch in epochs.items() if moment != LABEL]:
            epochs[NEXT] = max(used) + 1
