"""Runs rows, and judges them against their targets. Results are plain data, ready for JSON."""

import ctypes
import gc
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import tensorkeep as tk

from .rows import Call, Figure, Peer, Race, Row, Timed

Result = dict[str, Any]

FLOOR_MARGIN = 1.15
MISSED = "MISSED"


def measure(row: Row, runs: int) -> Iterator[Result]:
    for item in row.body():
        results = _run_race(item, runs) if isinstance(item, Race) else [_judge_figure(item)]
        for result in results:
            yield {"row": row.name, **result}


def _run_race(race: Race, runs: int) -> Iterator[Result]:
    _check_results(race)
    # Hiding what exists from the collector makes the collection before each call quick.
    gc.freeze()
    labels = (
        [f"{race.label}, first", f"{race.label}, repeated"] if race.first_call else [race.label]
    )
    ours: list[list[float]] = []
    peers: list[list[list[float]]] = [[] for _ in race.peers]
    floor: list[float] = []

    def time_turn(call: Call, count: int) -> list[float]:
        if race.first_call:
            _release_freed_memory()
        return [_time(race, call).seconds for _ in range(count)]

    for _ in range(runs):
        for peer, turns in zip(race.peers, peers, strict=True):
            turns.append(time_turn(peer.call, len(labels)))
        if race.floor:
            floor += time_turn(race.floor, 1)
        ours.append(time_turn(race.ours, len(labels)))
    gc.unfreeze()

    for index, label in enumerate(labels):
        our_times = [turn[index] for turn in ours]
        for peer, turns in zip(race.peers, peers, strict=True):
            peer_times = [turn[index] for turn in turns]
            yield {
                "label": label,
                "ours": _summary(our_times),
                "peer": {"name": peer.name, **_summary(peer_times)},
                "floor": _summary(floor) if floor else None,
                "amount": race.amount,
                "unit": race.unit,
                "ratio": min(peer_times) / min(our_times),
                "must": peer.must,
                "goal": peer.goal,
                "allowance": peer.allowance,
                "verdict": _judge_race(
                    peer, min(our_times), min(peer_times), min(floor, default=0)
                ),
            }


def _release_freed_memory() -> None:
    """A first call finds no touched pages to reuse, in our cache or in `malloc`'s heap."""
    tk.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _check_results(race: Race) -> None:
    """Doubles as the warm-up. `before` runs only once, or it would remove files yet to compare."""
    theirs = [_time(race, peer.call, prepare=i == 0).result for i, peer in enumerate(race.peers)]
    # The second call writes into memory that the first one freed.
    for _ in range(2 if race.first_call else 1):
        ours = _time(race, race.ours, prepare=False).result
        for peer, expected in zip(race.peers, theirs, strict=True):
            if not (peer.same or race.same)(ours, expected):
                raise AssertionError(f"{race.label}: our result differs from {peer.name}'s")
        del ours


def _time(race: Race, call: Call, *, prepare: bool = True) -> Timed:
    if prepare and race.before:
        race.before()
    # A collection would charge one call for the garbage of others.
    gc.collect()
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    return result if isinstance(result, Timed) else Timed(seconds, result)


def _summary(times: list[float]) -> Result:
    return {"best": min(times), "median": statistics.median(times), "times": times}


def _judge_race(peer: Peer, ours: float, theirs: float, floor: float) -> str:
    if peer.goal is not None and theirs / ours >= peer.goal:
        return "goal"
    if peer.must is None:
        return ""
    if (theirs + peer.allowance) / ours >= peer.must:
        return "must"
    return "must (floor)" if ours <= floor * FLOOR_MARGIN else MISSED


def _judge_figure(figure: Figure) -> Result:
    def meets(bound: float) -> bool:
        return figure.value >= bound if figure.higher_is_better else figure.value <= bound

    if figure.goal is not None and meets(figure.goal):
        verdict = "goal"
    elif figure.must is None:
        verdict = ""
    else:
        verdict = "must" if meets(figure.must) else MISSED
    return {**asdict(figure), "verdict": verdict}
