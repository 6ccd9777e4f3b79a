"""The reference is made from docstrings, and editors read those of the stub."""

import ast
import inspect
from pathlib import Path

from public_api import CLASSES, is_ours, members, public_objects

from tensorkeep import _native


def is_documented(cls, name):
    """An override may leave the explanation to the method that it overrides, if that is ours."""
    definitions = [vars(base)[name] for base in cls.__mro__ if is_ours(base) and name in vars(base)]
    is_code = inspect.isroutine(definitions[0]) or isinstance(definitions[0], property)
    return not (is_code or inspect.isgetsetdescriptor(definitions[0])) or any(
        getattr(definition, "__func__", definition).__doc__ for definition in definitions
    )


def test_every_public_function_class_and_method_has_a_docstring():
    things = public_objects().items()
    missing = [path for path, it in things if callable(it) and is_ours(it) and not it.__doc__]
    missing += [
        f"{path}.{name}"
        for path, cls in CLASSES.items()
        for name in members(cls)
        if not name.startswith("_") and not is_documented(cls, name)
    ]
    assert missing == []


def test_the_stub_has_the_docstrings_of_the_extension_module():
    stub = ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text())
    public = list(public_objects().values())
    bases = [base for cls in CLASSES.values() for base in cls.__mro__]
    pairs = {}
    for node in stub.body:
        thing = getattr(_native, getattr(node, "name", ""), None)
        if any(thing is other for other in public + bases):
            pairs[node.name] = node, thing
            for inner in node.body:
                if isinstance(inner, ast.FunctionDef) and not inner.name.startswith("_"):
                    pairs[f"{node.name}.{inner.name}"] = inner, getattr(thing, inner.name)
    assert {"as_storage", "_StorageBase.cast", "UntypedStorage.from_file"} <= pairs.keys()

    def words(text):
        return " ".join((text or "").split())

    in_stub = {name: words(ast.get_docstring(node)) for name, (node, _) in pairs.items()}
    assert in_stub == {name: words(thing.__doc__) for name, (_, thing) in pairs.items()}
