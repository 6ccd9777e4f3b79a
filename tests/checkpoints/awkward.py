"""One tiny checkpoint for each kind of awkward but ordinary input, with the right answer.

Kinds marked "Synthetic" imitate a writer that is not at hand.
"""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import gzip
import io
import json
import pathlib
import pickle
import random
import struct
import sys
import tarfile
import types
import warnings
import zipfile
from unittest import mock

import ml_dtypes
import numpy as np
import reference
import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import filesystem as dcp_fs
from torch.distributed.checkpoint import metadata as dcp_md
from torch.distributed.checkpoint._extension import ZStandard

KINDS = {}


def kind(suffix=".pt", holds=None, mentions=None):
    """`holds` builds the answer where torch cannot read the file; `mentions` marks a refusal."""

    def register(fn):
        KINDS[fn.__name__] = (fn, suffix, holds, mentions)
        return fn

    return register


def ramp(*shape, dtype=torch.float32):
    """1, 2, 3, ...: scrambling, shifting and zero-filling are all visible."""
    return torch.arange(1, torch.Size(shape).numel() + 1).reshape(shape).to(dtype).clone()


def plain():
    return {"w": ramp(3, 4), "b": ramp(5, dtype=torch.int64)}


def saved(obj, **kw):
    buf = io.BytesIO()
    torch.save(obj, buf, **kw)
    return buf.getvalue()


def legacy(obj):
    return saved(obj, _use_new_zipfile_serialization=False)


def members(obj):
    with zipfile.ZipFile(io.BytesIO(saved(obj))) as z:
        return {n: z.read(n) for n in z.namelist()}


def rezip(path, entries, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w") as z:
        for name, data in entries.items():
            z.writestr(zipfile.ZipInfo(name), data, method)


def flip_bit(path, inside):
    raw = bytearray(path.read_bytes())
    raw[raw.index(inside.numpy().tobytes()) + 6] ^= 0x10
    path.write_bytes(raw)


@contextlib.contextmanager
def private_package(*classes):
    """Pickle `classes` as members of a package the reader will not have."""
    module = types.ModuleType("someones_training_repo")
    for cls in classes:
        cls.__module__, cls.__qualname__ = module.__name__, cls.__name__
        setattr(module, cls.__name__, cls)
    with mock.patch.dict(sys.modules, {module.__name__: module}):
        yield


# ---- tensor geometry -------------------------------------------------------------


@kind()
def transposed(p):
    torch.save({"w": ramp(3, 4).t()}, p)


@kind()
def channels_last(p):
    torch.save({"w": ramp(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)}, p)


@kind()
def flat_buffer_with_offsets(p):
    flat = ramp(30)
    torch.save({"q": flat[:12].view(3, 4), "k": flat[12:24].view(4, 3), "v": flat[24:]}, p)


@kind()
def small_view_of_big_storage(p):
    torch.save({"row": ramp(64, 64)[40]}, p)


@kind()
def tied_weights(p):
    w = ramp(5, 2)
    torch.save({"embed": w, "same_object": w, "same_storage": w.detach()}, p)


@kind()
def scalars_and_empties(p):
    torch.save(
        {
            "step": torch.tensor(7),
            "none": torch.empty(0),
            "no_rows": torch.empty(0, 3),
            "past_end": ramp(4)[4:],
        },
        p,
    )


@kind()
def conj_and_neg_bits(p):
    def z():
        return torch.complex(ramp(4), ramp(4) * 10)

    torch.save({"conj": z().conj(), "neg": z().conj().imag}, p)


# ---- dtypes and tensor kinds -----------------------------------------------------


@kind()
def classic_dtypes(p):
    names = (
        "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    )
    torch.save({n: ramp(3, dtype=getattr(torch, n)) for n in names.split()}, p)


@kind()
def newer_dtypes(p):
    """Stored as untyped bytes with the dtype in the rebuild call."""
    names = (
        "uint16 uint32 uint64 complex32 float8_e4m3fn float8_e5m2 float8_e4m3fnuz "
        "float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    )
    known = [name for name in names.split() if hasattr(torch, name)]
    torch.save({n: ramp(16, dtype=torch.uint8).view(getattr(torch, n))[1:] for n in known}, p)


@kind()
def parameters(p):
    torch.save({"w": nn.Parameter(ramp(2, 2)), "frozen": nn.Parameter(ramp(2), False)}, p)


@kind()
def parameter_with_attributes(p):
    w = nn.Parameter(ramp(2, 2))
    w.partition_dim = 1
    torch.save({"w": w}, p)


@kind()
def tensor_with_attributes(p):
    t = ramp(3)
    t.scale = ramp(1)
    torch.save({"t": t}, p)


@kind()
def meta_tensor(p):
    torch.save({"offloaded": torch.empty(3, 4, device="meta"), "real": ramp(2)}, p)


@kind()
def sparse_tensors(p):
    dense = ramp(3, 3).triu()
    torch.save({"coo": dense.to_sparse(), "csr": dense.to_sparse_csr()}, p)


@kind()
def quantized_tensors(p):
    torch.save(
        {
            "per_tensor": torch.quantize_per_tensor(ramp(2, 3), 0.5, 1, torch.qint8),
            "per_channel": torch.quantize_per_channel(
                ramp(2, 3), ramp(2), torch.tensor([0, 1]), 0, torch.quint8
            ),
        },
        p,
    )


@kind()
def nested_tensor(p):
    torch.save({"ragged": torch.nested.nested_tensor([ramp(2), ramp(3)])}, p)


@kind()
def bare_storages(p):
    torch.save({"typed": ramp(3).storage(), "untyped": ramp(2).untyped_storage()}, p)


@kind()
def cuda_location(p):
    """Synthetic: CPU data labelled as if saved from a fourth GPU."""
    with mock.patch("torch.serialization.location_tag", lambda _: "cuda:3"):
        torch.save(plain(), p)


# ---- what surrounds the tensors --------------------------------------------------


@kind()
def root_is_tensor(p):
    torch.save(ramp(2, 3), p)


@kind()
def root_is_list(p):
    torch.save([ramp(2), (ramp(3), {"x": ramp(1)})], p)


@kind()
def state_dict_with_metadata(p):
    torch.save(nn.Sequential(nn.BatchNorm1d(2)).state_dict(), p)


@kind()
def nested_training_state(p):
    """Integer keys, lists of dicts, a Counter, inf and None."""
    net = nn.Linear(2, 2)
    opt = torch.optim.Adam(net.parameters())
    sched = torch.optim.lr_scheduler.MultiStepLR(opt, [2, 5])
    net(ramp(1, 2)).sum().backward()
    opt.step()
    torch.save(
        {
            "model": net.state_dict(),
            "opt": opt.state_dict(),
            "sched": sched.state_dict(),
            "best": float("inf"),
            "ema": None,
        },
        p,
    )


@kind()
def colliding_flat_names(p):
    torch.save({"a.b": ramp(1), "a": {"b": ramp(2)}, 0: ramp(3), "0": ramp(4)}, p)


@kind()
def whole_module(p):
    class Net(nn.Module):
        pass

    net = Net()
    net.first = net.again = nn.Linear(2, 2)
    net.register_buffer("scratch", ramp(2), persistent=False)
    with private_package(Net):
        torch.save(net, p)


@kind()
def numpy_values(p):
    torch.save(
        {
            **plain(),
            "lr": np.float64(0.1),
            "mean": np.asfortranarray(ramp(2, 3).numpy()),
            "labels": np.array(["cat", "dog"]),
        },
        p,
    )


@kind()
def rng_state_and_big_ints(p):
    torch.save(
        {
            **plain(),
            "py": random.Random(0).getstate(),
            "pcg": np.random.default_rng(0).bit_generator.state,
            "tokens": 2**40,
            "negative": -(2**70),
        },
        p,
    )


@kind()
def stdlib_hyperparameters(p):
    torch.save(
        {
            **plain(),
            "args": argparse.Namespace(
                out=pathlib.Path("runs/a"),
                dtype=torch.bfloat16,
                device=torch.device("cpu"),
                size=torch.Size([2, 3]),
            ),
            "timeout": datetime.timedelta(minutes=3),
            "tags": {1, 2},
            "history": collections.defaultdict(list, loss=[1.0]),
            "recent": collections.deque([1], 4),
            "window": slice(1, 3),
            "span": range(3),
        },
        p,
    )


@kind()
def uninstalled_config_classes(p):
    class Stage(enum.Enum):
        FIT = 1

    class AttrDict(dict):
        pass

    @dataclasses.dataclass
    class Config:
        stage: Stage
        prior: torch.Tensor

    with private_package(Stage, AttrDict, Config):
        torch.save({"state_dict": AttrDict(plain()), "cfg": Config(Stage.FIT, ramp(2))}, p)


@kind()
def bytes_and_extra_state(p):
    torch.save(
        {
            **plain(),
            "blob": b"\x00\xff",
            "empty": b"",
            "mutable": bytearray(b"ab"),
            "fc._extra_state": io.BytesIO(saved({"amax": ramp(2)})),
        },
        p,
    )


@kind()
def many_storages(p):
    """Long memo indices, several SETITEMS batches, data/10 sorting before data/2."""
    torch.save({f"t{i}": torch.tensor([i]) for i in range(1100)}, p)


@kind()
def pickle_protocol_4(p):
    torch.save(plain(), p, pickle_protocol=4)


@kind()
def pickle_protocol_5_numpy(p):
    torch.save({**plain(), "a": ramp(3).numpy()}, p, pickle_protocol=5)


# ---- containers ------------------------------------------------------------------


@kind(".pth.tar")
def legacy_stream(p):
    """Not a tar, whatever the name says."""
    flat = ramp(10)
    p.write_bytes(legacy({"odd": ramp(3, dtype=torch.uint8), "lo": flat[:4], "hi": flat[4:]}))


@kind()
def legacy_whole_module(p):
    """Holds 'module' persistent ids carrying class source text."""
    p.write_bytes(legacy(nn.Identity()))


@kind()
def legacy_python2_string(p):
    """Synthetic: a Python 2 byte string that is not UTF-8."""
    py3, py2 = b"X\x04\x00\x00\x00cafe", b"U\x04caf\xe9"
    p.write_bytes(legacy({**plain(), "note": "cafe"}).replace(py3, py2))


@kind()
def legacy_rebuild_tensor_v1(p):
    """Synthetic: the four-argument rebuild call."""

    class Old:
        def __reduce__(self):
            return torch._utils._rebuild_tensor, (ramp(7).storage(), 1, (3, 2), (1, 3))

    p.write_bytes(legacy({"w": Old()}))


@kind(".pth", holds=lambda: {"w": ramp(2, 3)})
def legacy_tar(p):
    """Synthetic: the earliest layout, a tar of storage and tensor tables."""

    def pk(x):
        return pickle.dumps(x, 2)

    w, body = ramp(2, 3), io.BytesIO()
    pickler = pickle.Pickler(body, 2)
    pickler.persistent_id = lambda o: "2" if o is w else None
    pickler.dump(collections.OrderedDict(w=w))
    parts = {
        "sys_info": pk({"protocol_version": 1000, "little_endian": True}),
        "pickle": body.getvalue(),
        "tensors": pk(1) + pk((2, 1, None)) + struct.pack("<6q", 2, 2, 3, 3, 1, 0),
        "storages": pk(1)
        + pk((1, "cpu", torch.FloatStorage))
        + struct.pack("<q", 6)
        + w.numpy().tobytes()
        + pk([]),
    }
    with tarfile.open(p, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in parts.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


@kind(".pkl", holds=plain)
def plain_pickle_of_tensors(p):
    p.write_bytes(pickle.dumps(plain()))


@kind()
def torchscript_archive(p):
    torch.jit.trace(nn.Linear(2, 2), ramp(1, 2)).save(str(p))


# The newest torch cannot write one.
if not hasattr(torch.jit, "trace"):
    del KINDS["torchscript_archive"]


@kind()
def no_crc(p):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(plain(), p)


@kind()
def early_zip_without_side_records(p):
    rezip(
        p,
        {
            n: d
            for n, d in members(plain()).items()
            if "/." not in n and not n.endswith("byteorder")
        },
    )


@kind()
def rezipped_stored_unaligned(p):
    rezip(p, dict(sorted(members(plain()).items())))


@kind()
def rezipped_deflated(p):
    rezip(p, members(plain()), zipfile.ZIP_DEFLATED)


@kind(holds=plain)
def rezipped_without_prefix(p):
    rezip(p, {n.split("/", 1)[1]: d for n, d in members(plain()).items()})


@kind("", holds=plain)
def unzipped_directory(p):
    zipfile.ZipFile(io.BytesIO(saved(plain()))).extractall(p)


@kind()
def zip64_records(p):
    """Synthetic: 64-bit size and offset fields without the gigabytes."""
    m = members(plain())
    with mock.patch("zipfile.ZIP64_LIMIT", 0):
        rezip(p, m)


@kind()
def big_endian(p):
    """Synthetic: swapped payloads, labelled as such."""
    m = members({"w": ramp(3, 4), "z": torch.complex(ramp(2), -ramp(2))})
    for key in ("archive/data/0", "archive/data/1"):
        m[key] = np.frombuffer(m[key], "u4").byteswap().tobytes()
    rezip(p, {**m, "archive/byteorder": b"big"})


@kind(".pt.gz", holds=plain)
def gzipped(p):
    p.write_bytes(gzip.compress(saved(plain()), mtime=0))


# ---- everyday accidents ----------------------------------------------------------


@kind(mentions=["empty"])
def empty_file(p):
    p.touch()


@kind(mentions=["truncated", "incomplete"])
def truncated_zip(p):
    p.write_bytes(saved({"w": ramp(1024)})[:3000])


@kind(mentions=["LFS"])
def git_lfs_pointer(p):
    p.write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
    )


@kind(".zip", holds=lambda: {"model.pth": plain()})
def checkpoint_inside_zip(p):
    rezip(p, {"model.pth": saved(plain())}, zipfile.ZIP_DEFLATED)


@kind(mentions=["checksum", "CRC"])
def flipped_bit(p):
    torch.save(plain(), p)
    flip_bit(p, plain()["w"])


# ---- safetensors -----------------------------------------------------------------

ST = ".safetensors"


@kind(ST)
def st_unaligned(p):
    head = json.dumps(
        {
            "flag": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
            "w": {"dtype": "F32", "shape": [3], "data_offsets": [1, 13]},
        }
    ).encode()
    head += b" " * ((2 - len(head)) % 8)
    p.write_bytes(struct.pack("<Q", len(head)) + head + b"\x07" + ramp(3).numpy().tobytes())


@kind(ST)
def st_bf16_and_fp8(p):
    safetensors.numpy.save_file(
        {n: ramp(4).numpy().astype(getattr(ml_dtypes, n)) for n in ("bfloat16", "float8_e4m3fn")}, p
    )


@kind(ST)
def st_scalars_and_empties(p):
    safetensors.torch.save_file(
        {"step": torch.tensor(7), "a": torch.empty(0), "b": torch.empty(2, 0)}, p
    )


@kind(ST)
def st_tied_name_dropped(p):
    net = nn.ModuleDict({"embed": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False)})
    net.head.weight = net.embed.weight
    safetensors.torch.save_model(net, str(p))


@kind("", holds=plain)
def st_sharded_with_index(p):
    p.mkdir()
    where = {"w": "model-00001-of-00002" + ST, "b": "model-00002-of-00002" + ST}
    for key, tensor in plain().items():
        safetensors.torch.save_file({key: tensor}, p / where[key], {"format": "pt"})
    (p / f"model{ST}.index.json").write_text(
        json.dumps({"metadata": {"total_size": 88}, "weight_map": where})
    )


@kind(ST, mentions=["trailing"])
def st_trailing_bytes(p):
    p.write_bytes(safetensors.torch.save(plain()) + b"\0" * 16)


@kind(ST, mentions=["truncated", "incomplete"])
def st_truncated(p):
    p.write_bytes(safetensors.torch.save(plain())[:-9])


# ---- DCP directories -------------------------------------------------------------


def dcp_save(p, state, **kw):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(p, sync_files=False, **kw), no_dist=True)


def dcp_by_hand(p, full, boxes):
    """Synthetic multi-rank save of one 2-D tensor: one (row, col, rows, cols) box per rank."""
    p.mkdir()
    chunks, where = [], {}
    for rank, (r, c, h, w) in enumerate(boxes):
        name, blob = f"__{rank}_0.distcp", saved(full[r : r + h, c : c + w].clone())
        (p / name).write_bytes(blob)
        chunks.append(dcp_md.ChunkStorageMetadata(torch.Size([r, c]), torch.Size([h, w])))
        where[dcp_md.MetadataIndex("w", [r, c], rank)] = dcp_fs._StorageInfo(name, 0, len(blob))
    entry = dcp_md.TensorStorageMetadata(dcp_md.TensorProperties(full.dtype), full.shape, chunks)
    (p / ".metadata").write_bytes(pickle.dumps(dcp_md.Metadata({"w": entry}, {"w": ("w",)}, where)))


@kind("", holds=lambda: {"model": plain(), "opt": {"state": {0: {"m": ramp(2)}}}})
def dcp_nested_with_non_tensors(p):
    dcp_save(
        p,
        {
            "model": plain(),
            "opt": {"state": {0: {"m": ramp(2)}}, "groups": [{"lr": 0.1}]},
            "step": 3,
        },
    )


@kind("", holds=plain)
def dcp_zstd(p):
    dcp_save(p, {**plain(), "step": 3}, _extensions=[ZStandard()])


@kind("", holds=plain)
def dcp_safetensors_payload(p):
    dcp_save(p, plain(), serialization_format=dcp_fs.SerializationFormat.SAFETENSORS)


# The oldest torch cannot write one.
if not hasattr(dcp_fs, "SerializationFormat"):
    del KINDS["dcp_safetensors_payload"]


@kind("", holds=lambda: {"w": ramp(5, 3)})
def dcp_uneven_grid(p):
    dcp_by_hand(p, ramp(5, 3), [(0, 0, 3, 2), (0, 2, 3, 1), (3, 0, 2, 2), (3, 2, 2, 1)])


@kind("", mentions=[".metadata"])
def dcp_missing_metadata(p):
    dcp_save(p, plain())
    (p / ".metadata").unlink()


@kind("", mentions=["__2_0.distcp"])
def dcp_missing_rank_file(p):
    dcp_uneven_grid(p)
    (p / "__2_0.distcp").unlink()


@kind("", mentions=["checksum", "CRC"])
def dcp_flipped_bit(p):
    dcp_save(p, plain())
    flip_bit(p / "__0_0.distcp", plain()["w"])


def write(name, folder):
    """Writes one kind. Gives its path, and its tensors or the words that its error must have."""
    make, suffix, holds, mentions = KINDS[name]
    path = folder / (name + suffix)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        make(path)
    if mentions:
        return path, {"mentions": mentions}
    return path, {
        "tensors": reference.describe(holds()) if holds else reference.describe_file(path)
    }
