"""The rows that people are shown of a tree, with repeated layers folded into one."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Hashable
from typing import NamedTuple

from tensorkeep._errors import printable
from tensorkeep._operations import wording
from tensorkeep._operations.subtrees import Subtree, Totals, total_of
from tensorkeep._values.parts import TensorParts

_NUMBERED = re.compile(r"(\D*)(\d{1,18})", re.ASCII)
# Of the values without tensors in one container, so many are shown.
_MOST_NAMED_VALUES = 50
_MOST_NUMBERED_VALUES = 5
_MOST_RUNS = 3
_TIMES = "\N{MULTIPLICATION SIGN}"


class Row(NamedTuple):
    """One or more subtrees of the same form. `left_out` counts the values that have no row.

    All of its text is safe to print.
    """

    label: str
    members: list[Subtree]
    totals: Totals
    children: list[Row]
    left_out: int

    def dtype_and_shape(self) -> tuple[str, str]:
        dtype, shape = map(printable, self.members[0].dtype_and_shape())
        return dtype, shape if len(self.members) == 1 else f"{len(self.members):,} {_TIMES} {shape}"

    def summary(self) -> str:
        """Of what is not a tensor. A dict's or a list's content speaks for itself."""
        first = self.members[0]
        is_evident = _is_mere_container(first) and (self.children or self.totals.tensors)
        return "" if is_evident else printable(first.summary())

    def remark(self) -> str:
        first, more = self.members[0], ", …" if len(self.members) > 1 else ""
        if first.tied_to is not None:
            return f"tied to {printable(first.tied_to)}{more}"
        if first.view is not None and not first.view.has_data:
            return "meta"
        return "as above" if first.is_repeat else ""

    def rest(self) -> str:
        return f"… {wording.counted(self.left_out, 'more value')}" if self.left_out else ""


def rows_of(
    root: Subtree, depth: int | None = None, *, folds: bool = True, shows_all: bool = False
) -> Row:
    """`folds` also hides the parts of sparse and quantized tensors. `shows_all` hides no value."""
    return _Folder(folds, shows_all).row("", [root], depth)


def _is_mere_container(node: Subtree) -> bool:
    is_plain = node.is_group or isinstance(node.value, dict | list | tuple)
    return is_plain and bool(node.children)


class _Folder:
    def __init__(self, folds: bool, shows_all: bool) -> None:
        self._folds, self._shows_all = folds, shows_all
        self._forms: dict[Hashable, int] = {}
        self._form_of: dict[Subtree, int] = {}

    def row(self, label: str, members: list[Subtree], depth: int | None) -> Row:
        first = members[0]
        totals = first.totals if len(members) == 1 else total_of(m.totals for m in members)
        hides_parts = isinstance(first.value, TensorParts) and self._folds
        hides_parts |= first.is_block_quantized and not self._shows_all
        if depth == 0 or hides_parts or not first.children:
            return Row(printable(label), members, totals, [], 0)
        groups, left_out = self._shortened(self._grouped(_corresponding(members)))
        below = None if depth is None else depth - 1
        children = [self.row(label, nodes, below) for label, nodes in groups]
        if label and len(children) == 1 and _is_mere_container(first):
            return children[0]._replace(label=f"{printable(label)}.{children[0].label}")
        return Row(printable(label), members, totals, children, left_out)

    def _grouped(self, children: list[list[Subtree]]) -> list[tuple[str, list[Subtree]]]:
        """Joins the numbered children that have the same stem and the same form."""
        matches = [(_NUMBERED.fullmatch(nodes[0].label), nodes) for nodes in children]
        # A file's names are often sorted as text, which puts 10 before 2.
        if all(match and not match[1] for match, _ in matches):
            matches.sort(key=lambda pair: int(pair[1][0].label))
        alike: dict[Hashable, list[tuple[re.Match[str] | None, list[Subtree]]]] = {}
        for position, (match, nodes) in enumerate(matches):
            kind = (match[1], self._form(nodes[0])) if match and self._folds else position
            alike.setdefault(kind, []).append((match, nodes))
        stands_for: dict[Subtree, tuple[str, list[Subtree]]] = {}
        for group in alike.values():
            numbered = [match for match, _ in group if match]
            # Two such as `norm1` and `norm2` are seldom a series.
            if len(numbered) > (2 if numbered and numbered[0][1] else 1):
                label = f"{numbered[0][1]}{{{_runs([match[2] for match in numbered])}}}"
                stands_for[group[0][1][0]] = label, [n for _, nodes in group for n in nodes]
            else:
                stands_for |= {nodes[0]: (nodes[0].label, nodes) for _, nodes in group}
        return [stands_for[nodes[0]] for _, nodes in matches if nodes[0] in stands_for]

    def _shortened(
        self, groups: list[tuple[str, list[Subtree]]]
    ) -> tuple[list[tuple[str, list[Subtree]]], int]:
        if self._shows_all:
            return groups, 0
        is_series = all(nodes[0].label.isdecimal() for _, nodes in groups)
        most = _MOST_NUMBERED_VALUES if is_series else _MOST_NAMED_VALUES
        plain = itertools.count(1)
        kept = [pair for pair in groups if pair[1][0].totals.tensors or next(plain) <= most]
        return kept, len(groups) - len(kept)

    def _form(self, node: Subtree) -> int:
        """A number that subtrees share if they would be shown alike."""
        if node not in self._form_of:
            inside = sorted((child.label, self._form(child)) for child in node.children)
            has_data = node.view is not None and node.view.has_data
            form = node.summary(), has_data, node.is_repeat, node.tied_to is None, *inside
            self._form_of[node] = self._forms.setdefault(form, len(self._forms))
        return self._form_of[node]


def _corresponding(members: list[Subtree]) -> list[list[Subtree]]:
    """For each child of the first member, that child of every member."""
    by_label = (sorted(member.children, key=operator.attrgetter("label")) for member in members)
    found = {nodes[0]: list(nodes) for nodes in zip(*by_label, strict=True)}
    return [found[child] for child in members[0].children]


def _runs(numbers: list[str]) -> str:
    """Such as `0..11`, or `1,3,5,…,23`."""
    ordered = enumerate(sorted(numbers, key=int))
    runs = []
    for _, pairs in itertools.groupby(ordered, lambda pair: int(pair[1]) - pair[0]):
        run = [number for _, number in pairs]
        runs.append(",".join(run) if len(run) < 3 else f"{run[0]}..{run[-1]}")
    return ",".join(runs if len(runs) <= _MOST_RUNS else [*runs[: _MOST_RUNS - 1], "…", runs[-1]])
