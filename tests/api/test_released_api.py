"""A program that was written against the release keeps working."""

import copy
import json
from pathlib import Path

import pytest
from public_api import describe

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def positional(signature):
    return signature.get("positional_only", {}) | signature.get("positional_or_keyword", {})


def by_keyword(signature):
    return signature.get("positional_or_keyword", {}) | signature.get("keyword_only", {})


def breaks_in_signature(old, new):
    if not old or not new:
        # It is an attribute, or a native function that does not tell its parameters.
        return
    places = list(positional(new))
    for place, name in enumerate(positional(old)):
        is_named = name in by_keyword(old)
        if place >= len(places) and "var_positional" not in new:
            yield f"{name} cannot be passed by position"
        elif place < len(places) and is_named and places[place] != name:
            yield f"{places[place]} has taken the place of {name}"
    if "var_positional" in old and "var_positional" not in new:
        yield "it takes no further positional arguments"
    for name in by_keyword(old):
        if name not in by_keyword(new) and "var_keyword" not in new:
            yield f"{name} cannot be passed by name"
    before = positional(old) | by_keyword(old)
    for name, default in (positional(new) | by_keyword(new)).items():
        has_some_default = before.get(name) == "..." and default is not None
        if name in before and before[name] not in (None, default) and not has_some_default:
            yield f"the default of {name} was {before[name]}, and is {default}"
        if name not in before and default is None and name not in places[: len(positional(old))]:
            yield f"{name} is new, and required"


def breaks(released, current):
    for path, old in released.items():
        if path not in current:
            yield f"{path} is gone"
        elif path.endswith(" fields"):
            # A tuple that grows can no longer be unpacked.
            if current[path] != old:
                yield f"{path} were {old}, and are {current[path]}"
        elif isinstance(old, list):
            yield from (f"{path} lack {item}" for item in old if item not in current[path])
        else:
            yield from (f"{path}: {cause}" for cause in breaks_in_signature(old, current[path]))


def test_nothing_that_was_released_has_changed():
    assert list(breaks(RELEASED, describe())) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda api: api.pop("Checkpointer.wait"), "Checkpointer.wait is gone"),
        (lambda api: api["save"]["keyword_only"].pop("durable"), "durable cannot be passed"),
        (lambda api: api["save"]["keyword_only"].update(durable="False"), "default of durable"),
        (lambda api: api["save"]["keyword_only"].update(level=None), "level is new, and required"),
        (lambda api: api["save"]["positional_or_keyword"].pop("obj"), "taken the place of obj"),
        (lambda api: api["verify() fields"].append("more"), "verify() fields were"),
        (lambda api: api["MismatchError bases"].remove("ValueError"), "lack ValueError"),
        (lambda api: api["convert flags"].remove("--dtype"), "convert flags lack --dtype"),
    ],
)
def test_each_kind_of_break_is_found(change, cause):
    changed = copy.deepcopy(RELEASED)
    change(changed)
    assert cause in "\n".join(breaks(RELEASED, changed))
