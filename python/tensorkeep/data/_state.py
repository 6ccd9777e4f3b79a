"""A loader's position, and its stored form: torchdata's layout with one key of our own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tensorkeep.data._plan import Epoch, Plan
from tensorkeep.data._randomness import States, from_json, to_json

KEY = "_tensorkeep"
VERSION = 1


class StateMismatchError(ValueError, AssertionError):
    """A state does not fit the loader. It is an `AssertionError` too, which torchdata raises."""

    __module__ = "tensorkeep.data"


class SamplerState(NamedTuple):
    sampler: Any
    iterator: Any
    drawn: int
    ended: bool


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
        "version": VERSION,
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
    return state


def read(state: Mapping[str, Any], plan: Plan, next_epoch: Epoch) -> Position:
    """The position for a loader with this plan. `next_epoch` supplies what torchdata leaves out."""
    try:
        position = _read_torchdata(state, next_epoch)
        if KEY in state:
            position = _read_ours(state[KEY], position)
    except StateMismatchError:
        raise
    except KeyError as error:
        raise StateMismatchError(f"this is not a loader's state: it lacks {error}") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise StateMismatchError(f"this is not a loader's state: {error}") from error
    saved = {"kind of dataset": "iterable" if position.iterable else "map-style", **position.fit}
    for name, value in saved.items():
        if plan.fit.get(name, value) != value:
            raise StateMismatchError(
                f"the state does not fit this loader: its {name} is {value!r}, "
                f"and the loader's is {plan.fit[name]!r}"
            )
    if position.num_workers != plan.source.num_workers:
        return _for_other_workers(position, plan.source.num_workers)
    return position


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
    if ours["version"] != VERSION:
        raise StateMismatchError(
            f"the state has version {ours['version']!r}, and this tensorkeep reads {VERSION}"
        )
    return replace(
        position,
        epoch=position.epoch._replace(number=_count(ours["epoch"]), seed=ours["seed"]),
        sampler=position.sampler._replace(ended=ours["sampler_ended"]),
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


def _for_other_workers(position: Position, num_workers: int) -> Position:
    if (
        position.from_torchdata
        or position.epoch.seed is None
        or position.iterable
        or not all(fetcher.is_stateless for fetcher in position.fetchers)
    ):
        raise StateMismatchError(
            f"the state does not fit this loader: its num_workers is {position.num_workers}, and "
            f"the loader's is {num_workers}. Only a stateless map-style dataset with "
            'seeding="batch" can change it'
        )
    ahead, number = set(position.ahead), position.sampler.drawn
    for _ in range(position.steps_since + position.errors_since):
        while number in ahead or number == position.sampler.drawn:
            number += 1
        ahead.add(number)
    step = position.step + position.steps_since
    return replace(
        position,
        num_workers=num_workers,
        fetchers=[FetcherState()] * max(num_workers, 1),
        step=step,
        last_worker=(step - 1) % max(num_workers, 1),
        steps_since=0,
        errors_since=0,
        ahead=frozenset(ahead),
    )


def end_epoch(state: dict[str, Any]) -> None:
    """Edits a stored state so that it resumes at the start of the next epoch.

    The sampler's epoch moves on too, for callers that use `set_epoch` only after the workers have
    been given their indices. Anything that is not a loader's state is left alone.
    """
    if "_iterator_finished" not in state:
        return
    state["_iterator_finished"] = True
    main = state.get("_snapshot", {}).get("_main_snapshot", state)
    sampler = (main.get("_sampler_iter_state") or {}).get("sampler_state")
    if isinstance(sampler, dict) and sampler.keys() == {"yielded", "epoch"}:
        sampler["epoch"] += 1
    elif epochs := state.get(KEY, {}).get("sampler_moments", {}).get("epochs"):
        epochs["next"] = max(epochs.values()) + 1
