"""Several writers and readers of one distributed checkpoint, on a disk and in a bucket."""

import multiprocessing
import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.testing._internal.two_tensor import TwoTensor

import tensorkeep as tk
from tensorkeep._errors import ConflictError
from tensorkeep._operations.locations import locate
from tensorkeep.distributed import Reader, Writer
from tensorkeep.testing import Rot13Example, get_test_extension_registry
from tensorkeep.transforms import Encrypt, FloatPack, Lz4, Pipeline, ZStandard
from torch_features import needs_saves_apart

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KEY = bytes(range(32))


@pytest.fixture
def bucket():
    yield (url := f"tensorkeep-memory://{uuid.uuid4().hex}/run")
    locate(url).remove()


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path, bucket):
    return bucket if request.param == "bucket" else str(tmp_path / "run")


def state(value, size=1000):
    return {"a": torch.full((size,), float(value)), "step": value, "b": torch.tensor([value])}


def assert_is(loaded, value, size=1000):
    torch.testing.assert_close(loaded, state(value, size), rtol=0, atol=0)


def suffixes(folder):
    return sorted(name.rpartition(".")[2] for name in locate(folder).names())


def by_reader(folder, size=1000, **options):
    dcp.load(loaded := state(0, size), storage_reader=Reader(folder, **options))
    return loaded


def by_writer(value, folder, **options):
    dcp.save(value, storage_writer=Writer(folder, **options))


def by_save(value, folder, **options):
    tk.save(value, folder, format="dcp", **options)


def cause_of(caught):
    return next(iter(caught.failures.values()))[0]


@pytest.mark.parametrize("save", [by_writer, by_save])
@pytest.mark.parametrize(
    "transforms",
    [
        [],
        [ZStandard()],
        [Lz4()],
        [Rot13Example()],
        [Pipeline([FloatPack(), Encrypt(KEY)], chunk_size=4096)],
    ],
    ids=["plain", "zstd", "lz4", "python", "pipeline"],
)
def test_a_save_replaces_the_one_before(folder, save, transforms):
    size = 40_000 if transforms and type(transforms[0]) is Rot13Example else 3_000_001
    options = {"key": KEY} if "Encrypt" in repr(transforms) else {}
    options["registry"] = get_test_extension_registry()
    for value in (1, 2):
        save(state(value, size), folder, transforms=transforms)
        assert_is(tk.load(folder, framework="torch", **options), value, size)
    assert_is(by_reader(folder, size, **options), 2, size)
    assert suffixes(folder) == ["distcp", "metadata"]


def test_overlapping_saves_and_loads_never_mix(folder):
    by_save(state(1), folder)
    over = threading.Event()

    def write(save, first):
        for value in range(first, first + 15):
            save(state(value), folder, durable=False)

    def read(load):
        while not over.is_set():
            try:
                loaded = load(folder)
            except ConflictError:
                continue
            except dcp.CheckpointException as error:
                assert isinstance(cause_of(error), ConflictError), error
            else:
                assert_is(loaded, loaded["step"])

    with ThreadPoolExecutor(6) as threads:
        loads = (by_reader, lambda source: tk.load(source, framework="torch"))
        readers = [threads.submit(read, load) for load in loads]
        saves = enumerate([by_save, by_writer] * 2, 1)
        try:
            for writer in [threads.submit(write, save, 100 * n) for n, save in saves]:
                writer.result()
        finally:
            over.set()
        for reader in readers:
            reader.result()
    assert tk.load(folder)["step"] % 100 == 14
    assert suffixes(folder) == ["distcp", "metadata"]


def test_a_save_during_a_load_is_not_damage(folder):
    class Overtaken(Reader):
        def read_data(self, plan, planner):
            by_save(state(2), folder)
            return super().read_data(plan, planner)

    by_save(state(1), folder)
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load(state(0), storage_reader=Overtaken(folder))
    assert type(cause_of(caught.value)) is ConflictError

    (items,) = (name for name in locate(folder).names() if name.endswith(".distcp"))
    (locate(folder) / items).remove()
    with pytest.raises(dcp.CheckpointException) as caught:
        by_reader(folder)
    assert type(cause_of(caught.value)) is tk.CorruptCheckpointError


@pytest.mark.parametrize("use_collectives", [True, pytest.param(False, marks=needs_saves_apart)])
def test_an_unfinished_first_save_is_not_damage(folder, use_collectives):
    class Watched(Writer):
        def finish(self, metadata, results):
            with pytest.raises(ConflictError, match="not finished"):
                Reader(folder).read_metadata()
            with pytest.raises(tk.CheckpointError) as caught:
                tk.load(folder)
            assert not isinstance(caught.value, tk.CorruptCheckpointError)
            super().finish(metadata, results)

    with pytest.raises(FileNotFoundError):
        Reader(folder).read_metadata()
    options = {} if use_collectives else {"use_collectives": False}
    dcp.save(state(1), storage_writer=Watched(folder), **options)
    assert_is(by_reader(folder), 1)


@pytest.mark.parametrize("save", [by_writer, by_save])
def test_the_next_save_removes_what_a_failed_one_left(folder, save):
    class Failing(Writer):
        def finish(self, metadata, results):
            raise OSError("no luck")

    kept = Failing(folder)
    with pytest.raises(dcp.CheckpointException):
        dcp.save(state(1), storage_writer=kept)
    save(state(2), folder)
    assert suffixes(folder) == ["distcp", "metadata"]
    assert_is(by_reader(folder), 2)


def test_a_transform_that_fails_leaves_nothing(folder):
    class Failing(Rot13Example):
        def transform_to(self, output):
            raise ZeroDivisionError

    by_save(state(1), folder)
    with pytest.raises(ZeroDivisionError):
        by_save(state(2), folder, transforms=[Failing()])
    assert suffixes(folder) == ["distcp", "metadata"]
    assert_is(by_reader(folder), 1)


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    class Killed(Writer):
        def finish(self, metadata, results):
            os.kill(os.getpid(), signal.SIGKILL)

    by_save(state(1), tmp_path)
    child = multiprocessing.get_context("fork").Process(
        target=dcp.save, args=(state(2),), kwargs={"storage_writer": Killed(tmp_path)}
    )
    child.start()
    child.join()
    assert suffixes(tmp_path) == ["distcp", "distcp", "metadata", "saving"]
    assert_is(by_reader(tmp_path), 1)
    by_save(state(3), tmp_path)
    assert suffixes(tmp_path) == ["distcp", "metadata"]


def test_a_stock_folder_opens_from_a_bucket(tmp_path, bucket):
    saved = {f"layer{n}": state(n) for n in range(5)}
    saved["wrapped"] = TwoTensor(torch.ones(1000), torch.zeros(1000))
    saved["long"] = "x" * 300_000
    dcp.save(saved, checkpoint_id=tmp_path)
    for file in tmp_path.iterdir():
        (locate(bucket) / file.name).write_bytes(file.read_bytes())
    loaded = tk.load(bucket, framework="torch", trusted=[TwoTensor])
    assert loaded.pop("long") == saved.pop("long")
    assert torch.equal(loaded.pop("wrapped").a, saved.pop("wrapped").a)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def run_a_job(_rank, bucket):
    with tk.Checkpointer(bucket, keep=1, transforms=[ZStandard()]) as checkpoints:
        for step, value in ((1, 1), (2, 2), (2, 3)):
            checkpoints.save(step, state(value))
        restored = state(0)
        assert checkpoints.restore(restored) == 2
        assert checkpoints.steps() == [2]
        assert suffixes(checkpoints.path(2)) == ["distcp", "metadata"]
    assert_is(restored, 3)


def test_a_job_saves_to_a_bucket(launch, bucket):
    launch(1, run_a_job, bucket)


def own_values(value):
    return {f"rank{dist.get_rank()}": torch.tensor([value])}


def overlap_on_ranks(rank, folder):
    class Overlapped(Writer):
        def finish(self, metadata, results):
            by_save(state(7), folder)
            super().finish(metadata, results)

    class FailsOnOne(Writer):
        def write_data(self, plan, planner):
            written = super().write_data(plan, planner)
            if rank == 0:
                raise OSError("no luck")
            return written

    kept = FailsOnOne(folder)
    with pytest.raises(dcp.CheckpointException):
        dcp.save(own_values(1), storage_writer=kept)
    dcp.save(own_values(2), storage_writer=Overlapped(folder))
    assert suffixes(folder) == ["distcp", "distcp", "metadata"]
    assert repr(tk.load(folder, framework="torch")[f"rank{rank}"]) == "tensor([2])"

    class Split(Reader):
        """Rank 0 reads one save's metadata, and rank 1 the next one's. Both keep their files."""

        def read_metadata(self):
            if rank == 0:
                metadata = super().read_metadata()
                files = {file: file.read_bytes() for file in folder.glob("*.distcp")}
                by_save({"rank0": torch.tensor([3]), "rank1": torch.tensor([3])}, folder)
                for file, content in files.items():
                    file.write_bytes(content)
            dist.barrier()
            return metadata if rank == 0 else super().read_metadata()

    dist.barrier()
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load(own_values(0), storage_reader=Split(folder))
    assert type(cause_of(caught.value)) is ConflictError


def test_ranks_share_a_folder_with_other_saves(launch, tmp_path):
    launch(2, overlap_on_ranks, tmp_path)


def save_apart(rank, folder):
    own = own_values(rank) | {"same name": torch.tensor([rank]), "nested": {rank: rank}}
    dcp.save(own, storage_writer=Writer(folder), use_collectives=False)
    both = {"rank0": torch.tensor([9]), "rank1": torch.tensor([9]), "same name": torch.tensor([9])}
    dcp.load(both, storage_reader=Reader(folder))
    assert [int(value) for value in both.values()] == [0, 1, rank]
    assert Reader(folder).read_metadata().planner_data.keys() >= {"nested.0", "nested.1"}
    assert suffixes(folder) == ["distcp", "distcp", "metadata", "metadata"]


@needs_saves_apart
def test_the_metadata_of_all_ranks_is_merged_and_the_own_wins(launch, tmp_path):
    launch(2, save_apart, tmp_path)
