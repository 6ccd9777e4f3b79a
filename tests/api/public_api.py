"""Describes the public API of the tensorkeep that is imported.

To renew the record after a release, run this on that release:

    python tests/api/public_api.py > tests/api/released.json
"""

import importlib
import inspect
import io
import json
import pkgutil
import typing

import tensorkeep
from tensorkeep._cli.commands import tensorkeep as command_line

# The special methods that users call through Python's syntax or through other libraries.
PROTOCOLS = {
    *("__len__", "__iter__", "__next__", "__getitem__", "__setitem__", "__contains__", "__bool__"),
    *("__enter__", "__exit__", "__call__", "__array__", "__dlpack__", "__dlpack_device__"),
}
# The function whose options each of these takes as `**options`, in a release that does so.
FORWARDS = {
    "load": "open",
    "lazy_load": "open",
    "load_into": "open",
    "diff": "open",
    "load_distributed_checkpoint": "load",
    "convert": "save",
    "torch.save": "save",
}


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("tensorkeep")


def public_modules(package=tensorkeep):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def public_objects():
    """What each public name stands for. The names lack the leading `tensorkeep.`."""
    return {
        f"{module.__name__}.{name}".removeprefix("tensorkeep."): getattr(module, name)
        for module in public_modules()
        for name in module.__all__
    }


def public_classes():
    """The classes that have a public name, and those that public functions return."""
    classes = {}
    for path, thing in public_objects().items():
        if inspect.isclass(thing):
            classes[path] = thing
        elif inspect.isfunction(thing):
            result = thing.__annotations__.get("return")
            result = thing.__globals__.get(result) if isinstance(result, str) else result
            if inspect.isclass(result) and is_ours(result) and result is not typing.Any:
                classes[f"{path}()"] = result
    return classes


def members(cls):
    """The public attributes that our own classes give to `cls`."""
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def signature(function):
    """The parameters by how they can be passed. Each has its default's `repr`, `...` or None."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (ValueError, TypeError):
        return {}
    kinds = {}
    for parameter in parameters:
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.name.startswith("_"):
            continue
        is_plain = isinstance(parameter.default, str | int | float | tuple | None)
        default = repr(parameter.default) if is_plain else "..."
        if parameter.default is io.DEFAULT_BUFFER_SIZE:
            # Its value differs between releases of Python, so the record has its name.
            default = "io.DEFAULT_BUFFER_SIZE"
        is_required = parameter.default is parameter.empty
        of_kind = kinds.setdefault(parameter.kind.name.lower(), {})
        of_kind[parameter.name] = None if is_required else default
    return kinds


def describe_class(path, cls, leave_out):
    public = [base for base in cls.__mro__[1:-1] if is_public(base)]
    yield f"{path} bases", sorted(base.__name__ for base in public)
    if fields := getattr(cls, "_fields", None):
        yield f"{path} fields", list(fields)
    for name in members(cls):
        member = getattr(cls, name, None)
        if not any(member is getattr(other, name, ...) for other in leave_out):
            yield f"{path}.{name}", signature(member) if inspect.isroutine(member) else {}


def is_public(cls):
    return not cls.__name__.startswith("_") and (not is_ours(cls) or cls in CLASSES.values())


def flags(command):
    spellings = (flag for option in command.params for flag in option.opts + option.secondary_opts)
    return [flag for flag in spellings if flag.startswith("-")]


def describe(*, briefly=False):
    """With `briefly`, a member that several classes share is described under the first only."""
    api = {path: signature(thing) for path, thing in public_objects().items()}
    described = []
    for path, cls in CLASSES.items():
        api.update(describe_class(path, cls, described if briefly else []))
        described.append(cls)
    for path, receiver in FORWARDS.items():
        if "var_keyword" in api[path]:
            own = api[path].get("keyword_only", {})
            api[path]["keyword_only"] = dict.fromkeys(api[receiver]["keyword_only"], "...") | own
    return api | {f"{name} flags": flags(it) for name, it in command_line.commands.items()}


CLASSES = public_classes()

if __name__ == "__main__":
    entries = describe(briefly=True).items()
    lines = [f"{json.dumps(path)}: {json.dumps(entry)}" for path, entry in entries]
    print("{\n" + ",\n".join(lines) + "\n}")
