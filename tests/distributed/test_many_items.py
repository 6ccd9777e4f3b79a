"""The quick ways for small tensors and for the metadata's records give what the general ways do."""

import io
import pickle
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import tensorkeep as tk
from tensorkeep._distributed.metadata import check_coverage
from tensorkeep.distributed import Reader, Writer
from tensorkeep.transforms import ZStandard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def mixed_state(count):
    generator = torch.Generator().manual_seed(0)
    whole = torch.randn(64, 64, generator=generator)
    kinds = [
        lambda n: whole[n % 64],
        lambda n: whole[: n % 7],
        lambda n: whole[:3, n % 60 :].T,
        lambda n: whole[:31] + n,
        lambda n: whole + n,
        lambda n: torch.tensor(n),
        lambda n: whole[0] > n / count,
        lambda n: (whole[1] * n).bfloat16(),
        lambda n: torch.complex(whole[2], whole[3] + n).conj(),
        lambda n: f"text {n}",
    ]
    return {f"v{n}": kinds[n % len(kinds)](n) for n in range(count)}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        if torch.is_tensor(value):
            torch.testing.assert_close(found[name], value, rtol=0, atol=0)
        else:
            assert found[name] == value


def stock_load(folder, like):
    state = {name: torch.zeros_like(v) if torch.is_tensor(v) else "" for name, v in like.items()}
    dcp.load(state, storage_reader=dcp.FileSystemReader(folder))
    return state


@pytest.mark.parametrize("way", ["save", "convert", "writer", "compressed"])
def test_small_tensors_among_other_values(tmp_path, way):
    # Enough for several blocks of the file, whose ends cut items in two.
    state, folder = mixed_state(2000 if way == "save" else 100), tmp_path / "dcp"
    if way == "convert":
        torch.save(state, tmp_path / "source.pt")
        tk.convert(tmp_path / "source.pt", folder, format="dcp")
    elif way == "writer":
        dcp.save(state, storage_writer=Writer(folder))
    else:
        tk.save(state, folder, format="dcp", transforms=[ZStandard()] * (way == "compressed"))
    assert_same(tk.load(folder, framework="torch"), state)
    if way != "compressed":
        assert_same(stock_load(folder, state), state)


def test_each_small_item_is_a_sound_zip_of_its_cast_values(tmp_path):
    state = {"state": {0: {"step": torch.tensor(1001.0), "mean": torch.tensor(1001.0)}}}
    tk.save(state, tmp_path, format="dcp", dtype="bfloat16")
    found = {}
    for index, place in dcp.FileSystemReader(tmp_path).read_metadata().storage_data.items():
        item = (tmp_path / place.relative_path).read_bytes()[place.offset :][: place.length]
        assert zipfile.ZipFile(io.BytesIO(item)).testzip() is None
        found[index.fqn] = torch.load(io.BytesIO(item)).item()
    assert found == {"state.0.step": 1001, "state.0.mean": 1000}


@pytest.mark.parametrize("transforms", [[], [ZStandard()]])
@pytest.mark.parametrize("damaged", ["values", "header"])
def test_a_damaged_small_source_is_named_and_nothing_is_committed(tmp_path, transforms, damaged):
    torch.save({"good": torch.ones(4), "bad": torch.full((4,), 3.0)}, source := tmp_path / "s.pt")
    old = torch.full((4,), 3.0).numpy().tobytes() if damaged == "values" else b"s/data/1"
    source.write_bytes(source.read_bytes().replace(old, bytes(len(old)), 1))
    with pytest.raises(tk.CorruptCheckpointError, match="'bad'"):
        tk.convert(source, tmp_path / "dcp", format="dcp", transforms=transforms)
    assert not list(tmp_path.glob("dcp/*"))


def test_the_metadata_is_what_torch_writes_and_reads(tmp_path):
    state = mixed_state(40)
    tk.save(state, tmp_path / "ours", format="dcp")
    dcp.save(state, checkpoint_id=tmp_path / "theirs")
    ours, theirs = (
        pickle.loads((tmp_path / name / ".metadata").read_bytes()) for name in ("ours", "theirs")
    )
    for described in theirs.state_dict_metadata.values():
        # The newest torch also notes the strides that a tensor had. They are optional.
        if getattr(getattr(described, "properties", None), "strides", None) is not None:
            described.properties.strides = None
    assert ours.state_dict_metadata == theirs.state_dict_metadata
    theirs = pickle.loads((tmp_path / "theirs" / ".metadata").read_bytes())
    assert ours.planner_data == theirs.planner_data
    assert ours.storage_data.keys() == theirs.storage_data.keys()
    for name, expected in (("ours", ours), ("theirs", theirs)):
        found = Reader(tmp_path / name).read_metadata()
        assert found == expected == pickle.loads(pickle.dumps(found))
        assert list(map(vars, found.storage_data)) == list(map(vars, expected.storage_data))
        assert type(found.state_dict_metadata["v0"].chunks[0].sizes) is torch.Size
    # An edit of one tensor's description leaves those of its kind alone.
    first, second = (ours.state_dict_metadata[name] for name in ("v0", "v10"))
    assert first == second and first.properties is not second.properties
    assert first.chunks is not second.chunks and first.chunks[0] is not second.chunks[0]


def with_extra(folder, extra):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.planner_data = extra
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return Reader(folder).read_metadata().planner_data


def test_unusual_records_are_built_too(tmp_path):
    cyclic, wider = ChunkStorageMetadata(None, torch.Size([-1])), MetadataIndex("w")
    cyclic.offsets = [cyclic]
    vars(wider)["note"] = torch.arange(3)
    cyclic, wider = with_extra(tmp_path, [cyclic, wider])
    assert cyclic.offsets[0] is cyclic and cyclic.sizes == torch.Size([-1])
    assert wider == MetadataIndex("w") and wider.note.tolist() == [0, 1, 2]


def test_a_record_cannot_be_given_a_special_method(tmp_path):
    chunk = ChunkStorageMetadata(torch.Size([0]), torch.Size([2]))
    del chunk.sizes
    chunk.__deepcopy__ = torch.Size
    with pytest.raises(tk.CheckpointError, match="__deepcopy__"):
        with_extra(tmp_path, chunk)


@pytest.mark.parametrize(
    ("columns", "is_tiled"),
    [
        ([(0, 2), (2, 4)], True),
        ([(2, 4), (0, 2)], True),
        ([(0, 2), (0, 2), (2, 0), (2, 4)], True),
        ([(0, 2), (2, 3)], False),
        ([(0, 2), (2, 5)], False),
        ([(0, 3), (2, 3)], False),
        ([(1, 5)], False),
        ([], False),
    ],
)
def test_chunks_along_one_dimension_must_tile_it(columns, is_tiled):
    def check(rows):
        chunks = [ChunkStorageMetadata([0, at], torch.Size([rows, size])) for at, size in columns]
        check_coverage("w", dcp.TensorStorageMetadata(None, torch.Size([3, 6]), chunks))

    if is_tiled:
        check(3)
    with pytest.raises(tk.CorruptCheckpointError):
        check(2 if is_tiled else 3)
