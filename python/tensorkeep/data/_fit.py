"""Fits a saved position to a loader with other ranks, workers or batches, or refuses it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from tensorkeep._errors import warn
from tensorkeep.data import _wrapped
from tensorkeep.data._plan import Plan, Source
from tensorkeep.data._randomness import derive_seed
from tensorkeep.data._sampling import innermost
from tensorkeep.data._set_up import SET_UP
from tensorkeep.data._state import (
    FetcherState,
    Position,
    SamplerState,
    StateMismatchError,
    distributed_state,
)
from tensorkeep.data._stateful import is_stateful
from tensorkeep.data._torch import DistributedSampler
from tensorkeep.data.sampler import BatchSampler, StatefulDistributedSampler

_BATCH_SIZE, _WORLD_SIZE, _LENGTH = "batch size", "world size", "dataset length"
_RANK, _IN_ORDER = "rank", "in_order"
_RANK_KEYS = {"rank", "_rank", "global_rank", "dp_rank", "process_index"}


def settings(source: Source, index_sampler: Any, in_order: bool) -> dict[str, Any]:
    """What a state records of its loader, by the names that an error message gives them."""
    sampler = innermost(index_sampler)
    world_size = _plain_int(getattr(sampler, "num_replicas", source.world_size))
    fit = {
        "kind of dataset": "iterable" if source.iterable else "map-style",
        _BATCH_SIZE: _plain_int(getattr(index_sampler, "batch_size", None)),
        _WORLD_SIZE: world_size,
        "seeding": source.seeding,
    }
    if world_size != 1:
        fit[_RANK] = _plain_int(getattr(sampler, "rank", source.rank))
    if source.iterable and (share := _wrapped.stream_share(source.dataset)):
        fit["stream's world size"], fit[_RANK] = share
    if source.num_workers and not in_order:
        fit[_IN_ORDER] = False
    if isinstance(sampler, DistributedSampler):
        shuffles = getattr(sampler, "shuffle", False)
        fit["sampler's seed"] = _plain_int(getattr(sampler, "seed", None)) if shuffles else None
    # The length of a stream with a state may be what is left of it.
    if not (source.iterable and is_stateful(source.dataset)):
        # torchdata does not ask, so a dataset may refuse in any way.
        with suppress(Exception):
            fit[_LENGTH] = len(source.dataset)
    return fit


def _plain_int(value: Any) -> int | None:
    return value.__index__() if hasattr(value, "__index__") else None


def can_deal(plan: Plan) -> bool:
    """Whether this loader's epochs follow one order that all ranks share."""
    index_sampler = plan.index_sampler
    sampler = index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler
    return not is_stateful(plan.source.dataset) and all(
        getattr(type(sampler), name, None) is getattr(StatefulDistributedSampler, name)
        for name in ("__iter__", "state_dict", "load_state_dict")
    )


def fitted(position: Position, plan: Plan) -> Position:
    """The position for a loader with this plan."""
    if plan.source.replay and position.iterable:
        position = replace(position, fetchers=list(map(_for_replay, position.fetchers)))
    saved = {"kind of dataset": "iterable" if position.iterable else "map-style", **position.fit}
    differing = [name for name, value in saved.items() if plan.fit.get(name, value) != value]
    has_other_workers = position.num_workers != plan.source.num_workers
    if not differing and not has_other_workers:
        return position
    is_dealable = can_deal(plan) and _cursor(position) is not None
    for name in differing:
        if name != _RANK and not (is_dealable and name in (_BATCH_SIZE, _WORLD_SIZE)):
            why = _why_not_dealt(position) if name == _WORLD_SIZE else ""
            _refuse(name, saved[name], plan.fit[name], why)
    if is_dealable and _is_in_step(position):
        return _dealt(position, plan)
    for name in (_WORLD_SIZE, _BATCH_SIZE):
        if name in differing:
            _refuse(name, saved[name], plan.fit[name], _why_not_dealt(position))
    if _RANK in differing:
        _check_other_rank(position, plan)
    return _for_other_workers(position, plan) if has_other_workers else position


def _for_replay(state: FetcherState) -> FetcherState:
    """Leaves out the dataset's own state, which a loader without `replay` has saved."""
    moments = dict(state.moments)
    if SET_UP in moments:
        moments["first"] = moments.pop(SET_UP)
    return state._replace(dataset=None, iterator=None, moments=moments)


def _refuse(name: str, saved: Any, ours: Any, why: str = "") -> NoReturn:
    raise StateMismatchError(
        f"the state does not fit this loader: its {name} is {saved!r}, and the loader's is "
        f"{ours!r}{why and '. '}{why}"
    )


def _has_dataset_state(position: Position) -> bool:
    return not all(fetcher.is_stateless for fetcher in position.fetchers)


def _why_not_dealt(position: Position) -> str:
    if position.iterable:
        return "An iterable dataset cannot be dealt to other ranks"
    if not _is_in_step(position):
        return "With in_order=False, the ranks had come to different places"
    return "Only a stateless dataset with tensorkeep's StatefulDistributedSampler can change it"


def _check_other_rank(position: Position, plan: Plan) -> None:
    """Refuses another rank's position if it cannot be this rank's, and warns if it may not be.

    Many programs, Lightning among them, save rank 0's state alone and load it on every rank. That
    is right when the state only counts, so it takes evidence to refuse it.
    """
    sampler, state = innermost(plan.index_sampler), position.sampler
    inner = state.iterator if isinstance(state.iterator, Mapping) else {}
    has_order = not isinstance(sampler, DistributedSampler) and (
        state.sampler is not None or bool(inner.keys() - {"samples_yielded"})
    )
    theirs, ours = position.fit[_RANK], plan.fit[_RANK]
    is_own = _has_dataset_state(position) or not _is_in_step(position)
    is_own = is_own or (has_order and hasattr(sampler, "rank"))
    users_states = [state[:2], *(fetcher[:2] for fetcher in position.fetchers)]
    if is_own and (theirs != 0 or _has_gaps(position) or _names_rank(users_states, theirs)):
        _refuse(_RANK, theirs, ours, "Each rank must load the state that it saved")
    if is_own or has_order or position.iterable:
        warn(
            f"rank {ours} is resuming from the loader state of rank {theirs}. That is exact only "
            "if the two had equal states. Let each rank load the state that it saved"
            + (", or pass replay=True to the loader" if _has_dataset_state(position) else "")
        )


def _names_rank(state: Any, rank: int) -> bool:
    """Whether a state has `rank` under a key such as "rank" or "dp_rank"."""
    if isinstance(state, list | tuple):
        return any(_names_rank(item, rank) for item in state)
    return isinstance(state, Mapping) and any(
        (type(value) is int and value == rank and key in _RANK_KEYS) or _names_rank(value, rank)
        for key, value in state.items()
    )


def _cursor(position: Position) -> Mapping[str, Any] | None:
    """The `StatefulDistributedSampler`'s state, if that is all there is to the position."""
    if position.from_torchdata or _has_dataset_state(position):
        return None
    return distributed_state(position.sampler) or None


def _has_gaps(position: Position) -> bool:
    first = position.sampler.drawn + 1
    return position.ahead != frozenset(range(first, first + len(position.ahead)))


def _is_in_step(position: Position) -> bool:
    """Whether every rank had been given the same stretch of its share."""
    return position.finished or (position.fit.get(_IN_ORDER, True) and not _has_gaps(position))


def _dealt(position: Position, plan: Plan) -> Position:
    """Deals what no rank has been given to this loader's ranks, workers and batches."""
    cursor, fit, source = _cursor(position), position.fit, plan.source
    assert cursor is not None
    sampler = innermost(plan.index_sampler)
    length = len(sampler.dataset)
    batches_since = position.steps_since + position.errors_since + len(position.ahead)
    taken = cursor["yielded"] + batches_since * (fit[_BATCH_SIZE] or 1)
    done = min(cursor.get("offset", 0) + taken * fit[_WORLD_SIZE], length)
    # A sampler that has ended may already point at the start of its next epoch.
    if position.finished or (position.sampler.ended and not taken):
        done = length
    yielded, offset = divmod(done, sampler.num_replicas)
    step = -(-done // (sampler.num_replicas * (plan.fit[_BATCH_SIZE] or 1)))
    cursor = {"yielded": yielded, "epoch": cursor["epoch"]} | ({"offset": offset} if offset else {})
    states: tuple[Any, Any] = cursor, None
    if plan.index_sampler is not sampler:
        states = None, {"samples_yielded": yielded, "sampler_state": cursor}

    epoch, rank = position.epoch, sampler.rank
    is_own = fit.get(_RANK, rank if fit[_WORLD_SIZE] != 1 else 0) == rank
    if source.seeding == "worker":
        # The saved workers' generators belong to other samples, so each rank gets new ones.
        key = (epoch.base_seed or sampler.seed, epoch.number, done, rank)
        epoch = epoch._replace(base_seed=derive_seed(key))
    elif source.seeding == "batch" and not (is_own and fit[_WORLD_SIZE] == plan.fit[_WORLD_SIZE]):
        epoch = epoch._replace(seed=derive_seed((epoch.seed or 0, rank)))
    return replace(
        _with_new_workers(position, source.num_workers, step),
        epoch=epoch,
        sampler=SamplerState(*states, drawn=step, ended=False, count=yielded),
        samples=yielded,
        ahead=frozenset(),
        generators=position.generators if is_own else {},
        fit=plan.fit,
    )


def _with_new_workers(position: Position, num_workers: int, step: int) -> Position:
    return replace(
        position,
        num_workers=num_workers,
        fetchers=[FetcherState()] * max(num_workers, 1),
        step=step,
        last_worker=(step - 1) % max(num_workers, 1),
        steps_since=0,
        errors_since=0,
        start=None,
    )


def _for_other_workers(position: Position, plan: Plan) -> Position:
    num_workers = plan.source.num_workers
    if (
        position.from_torchdata
        or position.epoch.seed is None
        or position.iterable
        or _has_dataset_state(position)
    ):
        _refuse(
            "num_workers",
            position.num_workers,
            num_workers,
            'Only a stateless map-style dataset can change it, with seeding="batch" or "sample", '
            "or with a StatefulDistributedSampler",
        )
    ahead, number = set(position.ahead), position.sampler.drawn
    for _ in range(position.steps_since + position.errors_since):
        while number in ahead or number == position.sampler.drawn:
            number += 1
        ahead.add(number)
    step = position.step + position.steps_since
    return replace(_with_new_workers(position, num_workers, step), ahead=frozenset(ahead))


def samples_of_all_ranks(position: Position) -> int:
    """The samples delivered in the epoch, with those of the other ranks of a shared order."""
    cursor = _cursor(position)
    if cursor is None:
        return position.samples
    samples: int = cursor.get("offset", 0) + position.samples * position.fit[_WORLD_SIZE]
    return min(samples, position.fit.get(_LENGTH, samples))
