"""Our transforms in torch's distributed checkpoints, and torch's in ours."""

import io
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import _extension as theirs
from torch.testing._internal.distributed import checkpoint_utils
from transform_cases import KEY, OTHER_KEY, TRANSFORMS, registry, weights

import tensorkeep as tk
from tensorkeep.testing import (
    Rot13Example,
    get_test_extension_registry,
    with_checkpoint_logging,
    with_temp_dir,
)
from tensorkeep.transforms import Encrypt, ExtensionRegistry, FloatPack, Lz4, Pipeline, ZStandard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STATE = {"w": torch.arange(60_000.0).reshape(200, 300).sin().bfloat16(), "note": "Some Text"}


def save(folder, *extensions):
    dcp.save(STATE, storage_writer=dcp.FileSystemWriter(folder, _extensions=extensions))


def check(state):
    assert torch.equal(state["w"], STATE["w"]) and state["note"] == STATE["note"]


def check_with_torch(folder, extensions):
    state = {"w": torch.zeros_like(STATE["w"]), "note": ""}
    dcp.load(state, storage_reader=dcp.FileSystemReader(folder, _extension_registry=extensions))
    check(state)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_ours_in_stock_classes(tmp_path, name):
    save(tmp_path, TRANSFORMS[name])
    check_with_torch(tmp_path, registry())
    key = KEY if name in ("encrypt", "all") else None
    check(tk.load(tmp_path, framework="torch", registry=registry(key)))
    if name not in ("mixed", "rot13"):
        check(tk.load(tmp_path, framework="torch", key=key))
        assert tk.verify(tmp_path, key=key).has_checksums


def test_floatpack_finds_the_weights_inside_an_item(tmp_path):
    save(tmp_path, FloatPack())
    assert (tmp_path / "__0_0.distcp").stat().st_size < STATE["w"].nbytes / 1.4


def test_each_side_reads_the_other(tmp_path):
    stock = checkpoint_utils.get_test_extension_registry()
    stock.register(Pipeline)
    for number, ours in enumerate([ZStandard(), Rot13Example(), Pipeline([FloatPack(), Lz4()])]):
        save(tmp_path / f"ours{number}", ours)
        check_with_torch(tmp_path / f"ours{number}", stock)
        check(tk.load(tmp_path / f"ours{number}", framework="torch", registry=stock))
    for number, other in enumerate([theirs.ZStandard(), checkpoint_utils.Rot13Example()]):
        save(tmp_path / f"theirs{number}", other)
        check_with_torch(tmp_path / f"theirs{number}", get_test_extension_registry())


def test_rot13_matches_torch_on_every_byte():
    sink, data = io.BytesIO(), bytes(range(256))
    checkpoint_utils.Rot13Example().transform_to(sink).write(data)
    assert Rot13Example().encode(data) == sink.getvalue() != data


def test_torch_extensions_as_stages(tmp_path):
    stages = [theirs.ZStandard(), checkpoint_utils.Rot13Example(), Encrypt(KEY)]
    known = ExtensionRegistry(KEY)
    known.register(checkpoint_utils.Rot13Example)
    data = weights(5000).tobytes()
    (reader,) = known.from_descriptor_list([Pipeline(stages).get_descriptor()])
    assert reader.decode(Pipeline(stages).encode(data)) == data
    assert Pipeline(stages).decode(reader.encode(data)) == data
    tk.save(STATE, tmp_path / "m.tk", transforms=stages)
    check(tk.load(tmp_path / "m.tk", framework="torch", registry=known))


def test_a_list_is_undone_last_applied_first(tmp_path):
    save(tmp_path, Encrypt(KEY), Rot13Example(), ZStandard(), FloatPack())
    check(tk.load(tmp_path, framework="torch", key=KEY, registry=get_test_extension_registry()))
    with pytest.raises(tk.UnsupportedFormatError, match=r"unknown transform.*stream\.rot13"):
        tk.open(tmp_path, key=KEY)


def test_keys_for_folders(tmp_path):
    save(tmp_path / "secret", Encrypt(KEY))
    save(tmp_path / "plain", Lz4())
    for key, text in ((None, "no key"), (OTHER_KEY, "key is wrong")):
        with pytest.raises(tk.DecryptionKeyError, match=text):
            tk.load(tmp_path / "secret", key=key)
    torch.save({"planted": 1}, tmp_path / "secret" / "meta.pt")
    for name in ("plain", "secret"):
        with pytest.raises(tk.UnsupportedFormatError, match="not encrypted"):
            tk.open(tmp_path / name, key=KEY)


def test_decorators_without_a_group():
    logger = logging.getLogger("torch.distributed.checkpoint")
    before = logger.level

    class Case:
        @with_temp_dir
        @with_checkpoint_logging
        def passes(self, value):
            return os.listdir(self.temp_dir), logger.level, value

        @with_checkpoint_logging(level=logging.DEBUG)
        @with_temp_dir
        def fails(self):
            Path(self.temp_dir, "file").touch()
            raise KeyError(logger.level)

    case = Case()
    assert case.passes(value=3) == ([], logging.INFO, 3)
    with pytest.raises(KeyError, match=str(logging.DEBUG)):
        case.fails()
    assert not os.path.exists(case.temp_dir) and logger.level == before


RANK = """
import os, sys, torch.distributed as dist
from tensorkeep.testing import with_temp_dir

class Case:
    @with_temp_dir
    def run(self):
        if rank == 0:
            open(os.path.join(self.temp_dir, "from-0"), "w").close()
        else:
            dist.barrier()
            print(os.listdir(self.temp_dir))

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
Case().run()
if rank == 0:
    dist.barrier()
dist.destroy_process_group()
"""


def test_ranks_share_a_directory_until_the_last_is_done(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, str(rank), tmp_path / "store"],
            env=os.environ | {"TMPDIR": str(temporary)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    assert "['from-0']" in [rank.communicate()[0] for rank in ranks][1]
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert not list(temporary.glob("tmp*"))
