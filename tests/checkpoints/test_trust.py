"""What each form of `trusted=` lets a file do, and the warning about what it leaves unbuilt."""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import mmap
import os
import pickle
import subprocess
import sys
import typing
import zipfile

import cloudpickle
import dill
import numpy as np
import omegaconf
import pytest
import torch
import torch.nn.functional as F
from awkward import saved as torch_saved
from checking import assert_same, saved, torch_load

import tensorkeep as tk
import tensorkeep.torch as tkt

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.UntrustedWarning")

CALLS = []


def note(*args):
    CALLS.append(args)


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


class Act(enum.StrEnum):
    RELU = "relu"


class Marked(torch.Tensor):
    pass


class Wrapped(torch.Tensor):
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, *_args, **_kwargs):
        return NotImplemented


@dataclasses.dataclass
class Holder:
    held: object

    def method(self):
        return self.held


def double_it(target, state):
    target.scale = state["half"] * 2


class Scaler:
    def __reduce__(self):
        return Scaler, (), {"half": self.scale / 2}, None, None, double_it


@pytest.fixture(autouse=True)
def _no_calls_yet():
    CALLS.clear()


@pytest.mark.parametrize("activation", [F.relu, F.gelu])
def test_a_whole_module_works_under_each_form_of_trust(activation):
    model = torch.nn.TransformerEncoderLayer(4, 2, 8, activation=activation).eval()
    data, x = torch_saved(model), torch.ones(1, 4)
    listed = [*{type(part) for part in model.modules()}, activation]
    for trusted in (listed, [torch.nn], torch.nn, [torch], "all"):
        assert torch.equal(tkt.load(data, trusted=trusted)(x), model(x))
    with torch.serialization.safe_globals(listed):
        assert torch.equal(tkt.load(data)(x), model(x))


def test_a_safe_global_may_have_another_name():
    data = pickle.dumps(Holder(1), 2).replace(__name__.encode(), b"old_module")
    with torch.serialization.safe_globals([(Holder, "old_module.Holder")]):
        assert tkt.load(data) == Holder(1)


def test_a_listed_function_is_called_and_a_module_s_is_only_referred_to():
    data = pickle.dumps([Call(note, 1), note])
    call, reference = tk.load(data, trusted=[sys.modules[__name__]])
    assert (call.qualname, reference, CALLS) == (f"{__name__}.note", note, [])
    assert tk.load(data, trusted=[note]) == [None, note] and CALLS == [(1,)]


def test_a_module_does_not_lend_the_classes_that_it_imported():
    data = f"\x80\x02c{__name__}\nsubprocess.Popen\n)R.".encode("latin-1")
    assert type(tk.load(data, trusted=[sys.modules[__name__]])) is tk.Opaque
    data = b"\x80\x02csubprocess\nTimeoutExpired\n."
    assert tk.load(data, trusted=[subprocess]) is subprocess.TimeoutExpired
    assert type(tk.load(b"\x80\x02cos\nstat_result\n.", trusted=[subprocess])) is tk.Opaque


def test_a_function_that_is_only_referred_to_cannot_be_run_or_changed_by_other_means():
    here = [sys.modules[__name__], functools]
    table = pickle.dumps(collections.defaultdict(note), 2)
    assert tk.load(table, trusted=here).default_factory is note
    uuid_with_that_state = b"\x80\x02cuuid\nUUID\n)\x81" + table[2:-1] + b"b."
    partial_that_is_called = pickle.dumps(functools.partial(note, 1), 2)[:-1] + b")R."
    for data in (uuid_with_that_state, partial_that_is_called):
        assert type(tk.load(data, trusted=here)) is tk.Opaque
    method = pickle.dumps(Holder.method, 2)[:-1] + pickle.dumps({"x": 1}, 2)[2:-1] + b"b."
    with pytest.raises(tk.CorruptCheckpointError, match="cannot be filled"):
        tk.load(method, trusted=[Holder])
    assert CALLS == []


def test_methods_and_torch_s_own_functions_are_referred_to():
    bound, relu = tk.load(
        pickle.dumps([Holder(3).method, torch.relu], 2), trusted=[Holder, torch.relu]
    )
    assert (bound(), relu) == (3, torch.relu)


def test_all_does_what_pickle_does():
    masked, scale = np.ma.masked_equal([1, 2], 2), 3
    for dumps in (cloudpickle.dumps, dill.dumps):
        loaded = tk.load(dumps([lambda x: x * scale, masked, slice(masked)]), trusted="all")
        assert (loaded[0](2), loaded[1].tolist(), loaded[2].stop.tolist()) == (6, *[[1, None]] * 2)
    with pytest.raises(ImportError, match="gone"):
        tk.load(b"\x80\x02cos\ngone\n.", trusted="all")


@pytest.mark.parametrize("wrong", ["everything", ["all"], [3], Holder(1)])
def test_other_values_are_not_trust(wrong):
    with pytest.raises(TypeError, match="trusted= takes"):
        tk.load(saved(1), trusted=wrong)


def test_configurations_with_annotations():
    config = omegaconf.OmegaConf.create({"lr": 0.1, "sizes": [1], "twice": "${lr}"})
    assert tkt.load(torch_saved(config), trusted=[omegaconf]).twice == 0.1
    hints = [typing.Any, typing.Dict[str, typing.Optional[int]], int | None, list[Holder]]  # noqa: UP006, UP045
    hints += [typing.Literal["a"], type(None), object, np.ndarray, torch.Tensor]
    assert tk.load(pickle.dumps(Holder(hints), 2), trusted=[Holder]).held == hints


def test_an_annotation_cannot_take_for_ever_to_hash():
    hint = int
    for _ in range(60):
        hint = Call(type(list[int]), tuple, (hint, hint))
    assert type(tk.load(pickle.dumps([hint]), trusted=[Holder])[0]) is tk.Opaque


def one_warning(load):
    with pytest.warns(tk.UntrustedWarning) as seen:
        load()
    assert len(seen) == 1 and seen[0].filename == __file__
    return str(seen[0].message)


@pytest.mark.parametrize("load", [tkt.load, tkt.lazy_load])
def test_one_warning_names_all_that_is_unbuilt_and_its_advice_works(load):
    tree = [argparse.Namespace(held=Holder(Act.RELU)), torch.ones(1).as_subclass(Marked), Wrapped()]
    data = torch_saved(tree)
    message = one_warning(lambda: load(data))
    assert "<" not in message.partition(": ")[2]
    argument = message.partition("pass trusted=")[2].partition(", or")[0]
    trusted = eval(argument, {__name__: sys.modules[__name__]})
    assert set(trusted) == {Act, Holder, Marked, Wrapped}
    assert list(map(type, tkt.load(data, trusted=trusted))) == list(map(type, tree))


def test_other_loads_warn_only_of_records_inside_built_objects(tmp_path):
    data = saved({"holder": Holder(Act.RELU), "w": np.ones(1)})
    tk.load(data), tk.lazy_load(data), tk.open(data).tree
    for load in (tk.load, tk.lazy_load, lambda *args, **options: tk.open(*args, **options).tree):
        assert "Act" in one_warning(functools.partial(load, data, trusted=[Holder]))
    data = saved(argparse.Namespace(act=Act.RELU))
    assert "Act" in one_warning(lambda: tk.load(data))
    tk.convert(data, tmp_path / "a.pt"), tk.verify(data), tk.diff(data, data)


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
def test_ordinary_tensors_do_not_warn():
    tensor = torch.nn.Parameter(torch.ones(2))
    tensor.tag = "x"
    tree = [tensor, torch.ones(2, 2).to_sparse(), torch.ones(2).device, np.ones(1), tensor.shape]
    tree += [torch.nested.nested_tensor([torch.ones(2, 2)], layout=torch.jagged)]
    assert len(tkt.load(torch_saved(tree))) == len(tkt.lazy_load(torch_saved(tree))) == 6


def test_messages_name_the_class_of_a_wrapped_tensor():
    parts = tk.load(torch_saved(Wrapped()))
    assert parts.qualname == f"{__name__}.Wrapped"
    for fail in (lambda: parts.missing, lambda: parts[0], parts.to_torch):
        with pytest.raises((AttributeError, TypeError), match="Wrapped"):
            fail()


def generators():
    kinds = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
    found = [np.random.Generator(getattr(np.random, kind)(1)) for kind in kinds]
    return [*found, np.random.RandomState(1)]


@pytest.mark.parametrize("dumps", [pickle.dumps, dill.dumps, saved, torch_saved])
def test_numpy_generators_go_on_where_they_were(dumps):
    originals = generators()
    for generator in originals:
        generator.standard_normal(3)
    for loaded, original in zip(tk.load(dumps(originals)), originals, strict=True):
        assert loaded.standard_normal(700).tolist() == original.standard_normal(700).tolist()
        if isinstance(original, np.random.Generator):
            assert loaded.spawn(1)[0].random() == original.spawn(1)[0].random()


def test_a_generator_whose_position_is_outside_its_buffer_is_not_built():
    function, args, (state, seeds) = np.random.MT19937(0).__reduce__()
    state["state"]["pos"] = -(10**6)
    call = Call(function)
    call.reduced = function, args, (state, seeds)
    assert type(tk.load(pickle.dumps(call))) is tk.Opaque


@pytest.mark.parametrize("dumps", [pickle.dumps, dill.dumps, saved])
def test_string_arrays(dumps):
    with_gaps = np.array(["a", None], np.dtypes.StringDType(na_object=None))
    arrays = [np.array([["a", "é"], ["", "d"]], "T").T, with_gaps, np.char.array(["ab"])]
    for loaded, array in zip(tk.load(dumps(arrays)), arrays, strict=True):
        assert (type(loaded), loaded.dtype) == (type(array), array.dtype)
        assert loaded.tolist() == array.tolist()


@pytest.mark.parametrize("protocol", [2, 4])
def test_dill_s_spellings_of_ordinary_values(protocol):
    values = [np.arange(3.0), {1}, frozenset({2}), collections.defaultdict(list, a=[1]), b"", 1j]
    values += [bytearray(b"a"), slice(1, 2), range(1, 9, 2), ..., int, type(None), {(1,): set()}]
    data = torch_saved(values, pickle_module=dill, pickle_protocol=protocol)
    assert_same(tk.load(data), values)


def converted(data):
    tk.convert(data, target := io.BytesIO())
    return torch_load(target.getvalue(), weights_only=False)


def test_a_state_setter_is_kept_run_if_trusted_and_never_skipped():
    (scaler := Scaler()).scale = 8.0
    for data in (torch_saved(scaler), saved(scaler)):
        assert converted(data).scale == 8.0
        assert tk.load(data, trusted=[Scaler, double_it]).scale == 8.0
        with pytest.raises(tk.UnsupportedFormatError, match="double_it"):
            tk.load(data, trusted=[Scaler])


@pytest.mark.parametrize("module", [cloudpickle, dill])
def test_functions_and_classes_stored_by_value_survive_convert(module):
    def factorial(n):
        return n * factorial(n - 1) if n else unit

    class Local:
        def answer(self):
            return super().__eq__(self), factorial(3)

    unit = 1
    function, instance = converted(torch_saved([factorial, Local()], pickle_module=module))
    assert (function(4), instance.answer()) == (24, (True, 6))


def test_values_that_a_cycle_makes_twice_are_not_taken_for_effects():
    inner = []
    inner.append(pair := (Holder(inner), Holder(2)))
    call = Call(Holder, through := [])
    through.append(call)
    loaded = tk.load(pickle.dumps([pair, call], 2), trusted=[Holder])
    assert loaded[0][0].held[0] is loaded[0] and loaded[1].held[0] is loaded[1]
    (first, _), second = tk.load(pickle.dumps([pair, call], 2))
    assert first._effects == second._effects == ()


def test_torch_s_default_settings_are_followed_or_refused(tmp_path):
    torch.save(torch.zeros(1 << 10), path := tmp_path / "a.pt")
    with torch.utils.serialization.config.patch("load.mmap", True):
        mapped = tkt.load(path)
    with open("/proc/self/maps") as maps:
        assert os.fspath(path) in maps.read() and not mapped.any()
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        assert not tkt.load(path).any()
        with pytest.raises(NotImplementedError, match="mmap_options"):
            tkt.load(path, mmap=True)
    for call in (lambda: tkt.load(path), lambda: tkt.save(mapped, tmp_path / "b.pt")):
        with torch.serialization.skip_data(), pytest.raises(NotImplementedError, match="skip_data"):
            call()
    with zipfile.ZipFile(path) as new, zipfile.ZipFile(tmp_path / "old.pt", "w") as old:
        for name in set(new.namelist()) - {"a/byteorder"}:
            old.writestr(name, new.read(name))
    big = torch.serialization.LoadEndianness.BIG
    with torch.utils.serialization.config.patch("load.endianness", big):
        assert not tkt.load(path).any()
        with pytest.raises(NotImplementedError, match="endianness"):
            tkt.load(tmp_path / "old.pt")


def test_a_damaged_file_raises_a_runtime_error_as_in_torch():
    with pytest.raises(RuntimeError, match="truncated"):
        tkt.load(torch_saved(torch.ones(2))[:300])


@pytest.mark.parametrize("kibibytes", [64, 128])
def test_a_deep_tree_on_a_small_stack_gives_a_value_or_an_error(kibibytes):
    program = f"""
import io, sys, threading, numpy as np, tensorkeep as tk
if sys.version_info >= (3, 14):
    # This Python cannot import a module on so small a stack.
    tk.verify, tk.convert, tk.diff
def attempt(call):
    try:
        call()
    except (tk.CheckpointError, RecursionError):
        pass
for wrap in (lambda x: {{"a": x}}, lambda x: [x], lambda x: (x,), lambda x: ValueError(x)):
    tree = np.ones(1)
    for depth in range(450):
        tree = wrap(tree)
    tk.save(tree, file := io.BytesIO())
    data = file.getvalue()
    calls = [lambda: tk.save(tree, io.BytesIO()), lambda: tk.load(data), lambda: tk.verify(data)]
    calls += [lambda: tk.convert(data, io.BytesIO()), lambda: tk.diff(data, data)]
    threading.stack_size({kibibytes} << 10)
    for call in calls:
        (thread := threading.Thread(target=attempt, args=[call])).start()
        thread.join()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
