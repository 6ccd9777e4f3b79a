"""What arrives from workers, and the memory that it arrives in."""

import collections
import gc
import os
import resource
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from loading import Indexed, descriptors, run_without_torch, take
from torch.utils.data import default_collate, default_convert

from tensorkeep.data import StatefulDataLoader, get_worker_info

Point = collections.namedtuple("Point", "x y")


class Tagged(torch.Tensor):
    pass


class Filled(Indexed):
    def __getitem__(self, index):
        return torch.full((4096,), index), np.full(4096, index, np.float32)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert actual.requires_grad == expected.requires_grad
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tolist() == expected.tolist()
        assert actual.flags.writeable
    elif isinstance(expected, collections.abc.Mapping):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert actual == expected


def as_arrays(value):
    if isinstance(value, torch.Tensor):
        return value.numpy()
    if isinstance(value, dict):
        return type(value)({key: as_arrays(item) for key, item in value.items()})
    if isinstance(value, Point):
        return Point(*map(as_arrays, value))
    return [as_arrays(item) for item in value] if isinstance(value, list) else value


BATCHES = [
    [torch.ones(5000), torch.zeros(5000)],
    [torch.ones(5000), torch.zeros(5000, dtype=torch.float64)],
    [torch.ones(9000, dtype=torch.bool)] * 2,
    [torch.arange(9.0)[1:5], torch.arange(9.0)[::2][:4]],
    [torch.arange(9000)[5:], torch.arange(9000)[:-5]],
    [np.ones((50, 90), np.float32).T, np.zeros((90, 50), np.float32)],
    [np.ones(2, np.float32), np.ones(2, np.int64)],
    [np.zeros((0, 3))] * 2,
    [np.array(1), np.array(2)],
    [np.float32(1), np.float32(2)],
    [np.float64(1), np.float64(2)],
    [1, 2],
    [1, 2.5],
    [2.5, 1],
    [True, False],
    ["a", "b"],
    [(1, "a", b"x"), (2, "b", b"y")],
    [(torch.ones(5000), np.ones(2, np.uint8), 1), (torch.zeros(5000), np.zeros(2, np.uint8), 2)],
    [{"b": torch.tensor(1.0), "a": 2}, {"a": 3, "b": torch.tensor(4.0)}],
    [{1: torch.ones(5000), Point(1, 2): 2}] * 2,
    [(torch.ones(2, 3).T, "a", 0.5)] * 2,
    [(torch.empty(0, 2), 1)] * 2,
    [(7,), (8,)],
    [(), ()],
    [{}, {}],
    [Point(1, [2.0, 3.0]), Point(4, [5.0, 6.0])],
    [collections.OrderedDict(b=1, a={"c": "x"}), collections.OrderedDict(a={"c": "y"}, b=2)],
]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_default_collation_follows_torchs_rules(framework, workers):
    samples = [sample for batch in BATCHES for sample in batch]
    convert = as_arrays if framework == "numpy" else lambda batch: batch
    options = {"num_workers": workers, "framework": framework}
    assert_same(
        list(StatefulDataLoader(samples, 2, **options)),
        [convert(default_collate(batch)) for batch in BATCHES],
    )
    assert_same(
        list(StatefulDataLoader(samples, None, **options)),
        [convert(default_convert(sample)) for sample in samples],
    )


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_what_cannot_be_collated_is_an_error(framework):
    cases = [
        ([None, None], TypeError),
        ([np.array(["a"])] * 2, TypeError),
        ([[1], [1, 2]], RuntimeError),
        ([(1,), (1, 2)], RuntimeError),
        ([{"a": 1}, {"b": 1}], KeyError),
        ([np.ones(5000), np.ones(1)], RuntimeError),
        ([torch.ones(5000), torch.ones(1)], RuntimeError),
        ([torch.eye(2).to_sparse()] * 2, RuntimeError),
    ]
    samples = [sample for batch, _ in cases for sample in batch]
    iterator = iter(StatefulDataLoader(samples, 2, num_workers=1, framework=framework))
    for _, error in cases:
        with pytest.raises(error):
            next(iterator)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_batches_without_workers_are_torchs(dtype):
    samples = list(torch.rand(2, 1 << 20).to(dtype))
    (batch,) = StatefulDataLoader(samples, 2)
    assert_same(batch, default_collate(samples))
    assert batch.data_ptr() % 64 == 0


@pytest.mark.usefixtures("forking")
def test_a_worker_stacks_the_values_of_tensors_and_not_just_their_bytes():
    plain, large = torch.tensor([1 + 2j]), torch.rand((1 << 22) + 3)
    batches = [
        [plain, plain.conj()],
        [plain.imag, plain.conj().imag],
        [torch.ones(2), torch.ones(2, requires_grad=True)],
        [torch.ones(2), torch.ones(2).as_subclass(Tagged)],
        [large[1:], large[:-1]],
    ]
    samples = [sample for batch in batches for sample in batch]
    for batch, expected in zip(StatefulDataLoader(samples, 2, num_workers=1), batches, strict=True):
        assert_same(batch, torch.stack(expected))


def test_without_workers_memory_is_reused_only_after_its_last_view():
    samples = [torch.full((1 << 20,), float(index)) for index in range(9)]
    iterator = iter(StatefulDataLoader(samples))
    kept = [next(iterator)[0, :1], next(iterator).numpy()[0, :1], next(iterator).detach()[0, :1]]
    assert len({next(iterator).data_ptr() for _ in range(6)}) == 1
    assert [view.tolist() for view in kept] == [[0], [1], [2]]


@pytest.mark.usefixtures("forking")
def test_a_rule_added_to_torch_applies_in_workers(monkeypatch):
    table = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(table, torch.Tensor, lambda batch, collate_fn_map: len(batch))
    assert take(StatefulDataLoader(Filled(3), 2, num_workers=1)) == [[2, 2], [1, 1]]


@pytest.mark.usefixtures("forking")
def test_a_rule_for_containers_applies_in_workers(monkeypatch):
    table = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(table, collections.abc.Sequence, lambda batch, collate_fn_map: len(batch))
    assert take(StatefulDataLoader(Filled(3), 2, num_workers=1)) == [2, 1]


def awkward_batch(_):
    base = torch.arange(60_000.0).reshape(3, 100, 200)
    stacked = default_collate([base[0], base[1]])
    return {
        "channels last": base.permute(1, 2, 0),
        "gaps": base[:, ::2],
        "expanded": base[0, 0].expand(50, 200),
        "stacked": [stacked, stacked[0], stacked[1], stacked.view(-1)],
        "bfloat16": default_collate([base.bfloat16()] * 2),
        "conjugate": torch.ones(3, dtype=torch.complex64).mul(1j).conj(),
        "scalar": torch.tensor(2, dtype=torch.bfloat16),
        "empty": torch.empty(0, 2),
        "gradient": torch.ones(2, requires_grad=True),
        "subclass": base[1].as_subclass(Tagged),
        "sparse": torch.eye(3).to_sparse(),
        "reversed": np.arange(9000)[::-1],
        "fortran": np.asfortranarray(base.numpy()),
        "read-only": np.frombuffer(bytes(range(256)) * 100, np.uint8),
        "big-endian": np.arange(5, dtype=">i4"),
        "records": np.zeros(3, [("a", "i2"), ("b", "f8")]),
        "dates": np.array(["2020-01-01"], "datetime64[D]"),
        "text": np.array(["ab", "c"]),
        "ml_dtypes": np.ones(3, ml_dtypes.bfloat16),
        "objects": np.array([{}, "a"], object),
        "many": [np.full(1000, number) for number in range(100)],
        "long": ["word" * number for number in range(400)],
    }


def test_any_batch_arrives_as_it_was_made():
    (batch,) = StatefulDataLoader([0], num_workers=1, collate_fn=awkward_batch)
    expected = awkward_batch(None)
    assert_same(batch, expected)
    assert batch["channels last"].stride() == expected["channels last"].stride()


def is_in_an_arena(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return "memfd:tensorkeep" in line
    return False


def in_an_object(samples):
    return [types.SimpleNamespace(array=np.stack([array for _, array in samples]))]


def test_large_arrays_are_views_of_a_few_reused_slots():
    addresses = {batch[0].data_ptr() for batch in StatefulDataLoader(Filled(200), num_workers=1)}
    assert len(addresses) <= 12
    tensor, array = next(iter(StatefulDataLoader(Filled(2), 2, num_workers=1)))
    (custom,) = next(iter(StatefulDataLoader(Filled(2), 2, num_workers=1, collate_fn=in_an_object)))
    assert all(map(is_in_an_arena, [tensor.data_ptr(), array.data_ptr(), custom.array.ctypes.data]))


def test_kept_batches_stay_right_and_cost_no_descriptors():
    gc.collect()
    before = descriptors()
    iterator = iter(StatefulDataLoader(Filled(1500), num_workers=2))
    kept = [next(iterator)[0][0, 5:7]]
    during = descriptors()
    kept += [next(iterator)[0][0, 5:7] for _ in range(1499)]
    assert descriptors() == during
    assert next(iterator, None) is None
    assert descriptors() == before
    assert [view.tolist() for view in kept] == [[index] * 2 for index in range(1500)]
    assert Path("/proc/self/maps").read_text().count("memfd:tensorkeep") < 100


def test_a_view_that_a_fork_inherited_is_not_overwritten():
    iterator = iter(StatefulDataLoader(Filled(60), num_workers=1))
    take(iterator, 1)
    array = next(iterator)[1].numpy()
    wait, proceed = os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(int((array != 1).any()))
    del array
    assert len(take(iterator)) == 58
    os.write(proceed, b"x")
    assert os.waitpid(child, 0)[1] == 0
    os.close(wait)
    os.close(proceed)


class Keeping:
    """Changes each batch after it has been sent."""

    last = None

    def __call__(self, samples):
        if self.last is not None:
            self.last[0].fill_(-1)
        self.last = default_collate(samples)
        return self.last


def test_a_worker_cannot_change_a_delivered_batch():
    batches = list(StatefulDataLoader(Filled(5), num_workers=1, collate_fn=Keeping()))
    assert [int(tensor.max()) for tensor, _ in batches] == list(range(5))


def test_tasks_longer_than_the_socket_arrive():
    loader = StatefulDataLoader(range(900_000), 150_000, num_workers=2, collate_fn=list)
    assert [index for batch in loader for index in batch] == list(range(900_000))


def limit_shared_memory(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))


def test_a_shortage_of_shared_memory_is_an_exception():
    samples = [torch.zeros(1 << 20), torch.ones(5000)]
    iterator = iter(StatefulDataLoader(samples, num_workers=1, worker_init_fn=limit_shared_memory))
    with pytest.raises(MemoryError, match="cannot get memory"):
        next(iterator)
    assert next(iterator).sum() == 5000


def test_a_batch_larger_than_the_machine_is_an_exception():
    loader = StatefulDataLoader([torch.zeros(1).expand(1 << 42)], num_workers=1)
    with pytest.raises(MemoryError):
        next(iter(loader))


class Reporting(Indexed):
    def __getitems__(self, indices):
        info = torch.utils.data.get_worker_info()
        assert info is get_worker_info()
        assert info.dataset is self
        return [(info.id, info.num_workers, info.seed - torch.initial_seed(), self.noisy)]


def mark_dataset(worker_id):
    get_worker_info().dataset.noisy = 10 + worker_id


def test_workers_know_who_they_are():
    loader = StatefulDataLoader(Reporting(2), num_workers=2, worker_init_fn=mark_dataset)
    assert take(loader) == [[[0], [2], [0], [10]], [[1], [2], [0], [11]]]
    assert get_worker_info() is None


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_other_start_methods_give_the_same_batches(context):
    def run(context):
        dataset = torch.utils.data.TensorDataset(torch.arange(50_000.0).reshape(5, -1))
        torch.manual_seed(0)
        return list(
            StatefulDataLoader(dataset, 2, True, num_workers=1, multiprocessing_context=context)
        )

    assert_same(run(context), run("fork"))


def test_without_torch_it_yields_arrays_in_torchs_order():
    output = run_without_torch("""
        import random
        import numpy as np
        from tensorkeep.data import *
        from tensorkeep.data.sampler import *

        class Noise(IterableDataset):
            def __iter__(self):
                for index in range(get_worker_info().id, 12, 2):
                    yield {"index": index, "noise": np.random.rand(3000) + random.random()}

        def listed(batches):
            return [(batch["index"].tolist(), batch["noise"].tolist()) for batch in batches]

        loader, resumed = (StatefulDataLoader(Noise(), 2, num_workers=2) for _ in "ab")
        iterator = iter(loader)
        assert type(next(iterator)["noise"]) is np.ndarray
        resumed.load_state_dict(loader.state_dict())
        assert listed(resumed) == listed(iterator) != []

        loader, resumed = (StatefulDataLoader(range(9), 3, True, seeding="batch") for _ in "ab")
        iterator = iter(loader)
        next(iterator)
        resumed.load_state_dict(loader.state_dict())
        assert np.array_equal(list(resumed), list(iterator))
        assert list(StatefulDistributedSampler(range(5), 2, 1, shuffle=False)) == [1, 3, 0]
        try:
            StatefulDataLoader([], framework="torch")
        except ImportError:
            loader = StatefulDataLoader(range(9), 9, True, generator=Generator(5))
            print([batch.tolist() for _ in range(2) for batch in loader])
    """)
    loader = StatefulDataLoader(range(9), 9, True, generator=torch.Generator().manual_seed(5))
    assert output.strip() == str(take(loader) + take(loader))


def test_importing_the_package_leaves_the_loader_out():
    script = "import tensorkeep; print('tensorkeep.data' in sys.modules)"
    assert run_without_torch(script) == "False\n"
