"""How a row describes what to measure."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

Call = Callable[[], Any]
Same = Callable[[Any, Any], object]


@dataclass(frozen=True)
class Timed:
    """What a call returns when it times itself, because only part of it counts."""

    seconds: float
    result: Any = None


@dataclass(frozen=True)
class Peer:
    """Another library's way to do the work.

    `must` and `goal` are its best time over ours. `allowance` is in seconds, and is added to its
    time when judging `must`. `same` replaces the race's own for this peer.
    """

    name: str
    call: Call
    _: KW_ONLY
    must: float | None = None
    goal: float | None = None
    allowance: float = 0.0
    same: Same | None = None


@dataclass(frozen=True)
class Race:
    """Calls to time in alternation. Their results are freed outside the timing.

    same: `same(our result, a peer's result)` must be true. It is asked in an untimed first round.
    floor: only moves the same bytes. Coming within 1.15 times its time also meets `must`.
    before: runs ahead of every timed call, to remove files say, and once ahead of the first round.
    first_call: times ours and each peer twice: with fresh memory, and then repeated.
    amount, unit: the work in one call, such as `0.27, "GB"`, to show as a rate.
    """

    label: str
    _: KW_ONLY
    ours: Call
    peers: Sequence[Peer]
    same: Same
    floor: Call | None = None
    before: Call | None = None
    first_call: bool = False
    amount: float | None = None
    unit: str = ""


@dataclass(frozen=True)
class Figure:
    """A measured number that is not a time. `must` and `goal` are upper bounds by default."""

    label: str
    value: float
    unit: str = ""
    _: KW_ONLY
    must: float | None = None
    goal: float | None = None
    higher_is_better: bool = False


Body = Callable[[], Iterator[Race | Figure]]
B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Row:
    name: str
    body: Body
    env: Mapping[str, str]

    @property
    def area(self) -> str:
        return self.body.__module__.rpartition(".")[2]


ROWS: dict[str, Row] = {}


def row(name: str, *, env: Mapping[str, str] | None = None) -> Callable[[B], B]:
    """Registers a row. It runs in a process of its own, which starts with `env` set."""

    def register(body: B) -> B:
        if name in ROWS:
            raise ValueError(f"two rows are named {name!r}")
        ROWS[name] = Row(name, body, env or {})
        return body

    return register
