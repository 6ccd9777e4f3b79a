import gc
import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from transform_cases import (
    CHUNK,
    CHUNKED,
    KEY,
    TRANSFORMS,
    Counting,
    Sink,
    Source,
    noise,
    registry,
    weights,
)

import tensorkeep as tk
from tensorkeep.testing import Rot13Example
from tensorkeep.transforms import (
    Encrypt,
    ExtensionRegistry,
    FloatPack,
    Lz4,
    Pipeline,
    ZStandard,
)

every = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
POOL = weights(20_000).tobytes() + bytes(9000) + noise(9000) + weights(9000, np.float32).tobytes()


@every
@quick
@given(
    start=st.integers(0, len(POOL)),
    writes=st.lists(st.integers(0, 3 * CHUNK) | st.sampled_from([CHUNK, None]), max_size=8),
    most=st.sampled_from([97, CHUNK, 1 << 20]),
    read_size=st.integers(50, 3 * CHUNK),
)
def test_any_pattern_of_writes_and_reads(transform, start, writes, most, read_size):
    sink, written, pool = Sink(most), bytearray(), bytearray(POOL)
    with transform.transform_to(sink) as stream:
        for size in writes:
            if size is None:
                stream.flush()
                continue
            part = memoryview(pool)[start + len(written) :][:size]
            assert stream.write(part) == len(part)
            written += part
            assert stream.tell() == len(written)
    assert sink.closed and pool == POOL

    (reader,) = registry().from_descriptor_list([transform.get_descriptor()])
    assert reader.decode(sink.data) == written
    stream, room, found = reader.transform_from(Source(sink.data, most)), bytearray(read_size), b""
    assert not stream.seekable()
    while count := stream.readinto(room):
        found += room[:count]
    assert found == written and stream.read() == b""


@every
@pytest.mark.parametrize("size", [0, 1, 512 << 10, (9 << 20) + 3])
def test_one_shot_and_stream_agree(transform, size):
    data = (POOL * (size // len(POOL) + 1))[:size]
    assert transform.transform_from(io.BytesIO(transform.encode(data))).read() == data
    sink = Sink()
    with transform.transform_to(sink) as stream:
        stream.write(data[:5])
        stream.write(data[5:])
    assert bytes(transform.decode(sink.data)) == data


@pytest.mark.parametrize("name", [*CHUNKED, "rot13"])
@quick
@given(st.lists(st.tuples(st.integers(0, len(POOL) + 9), st.integers(0, 2), st.integers(0, 9000))))
def test_seeking(name, moves):
    transform = TRANSFORMS[name]
    source = io.BytesIO(bytes(transform.encode(POOL)))
    stream, model = transform.transform_from(source), io.BytesIO(POOL)
    for target, whence, size in moves:
        offset = target - (0, model.tell(), len(POOL))[whence]
        assert stream.seek(offset, whence) == model.seek(offset, whence)
        assert stream.read(size) == model.read(size)
        assert stream.tell() == model.tell()


def test_a_seek_reads_only_its_chunks():
    data = noise(8 << 20)
    source = Counting(b"before" + Encrypt(KEY).encode(data))
    source.seek(6)
    stream = Encrypt(KEY).transform_from(source)
    stream.seek(5 << 20)
    assert stream.read(10) == data[5 << 20 :][:10]
    assert source.count < 600 << 10


@pytest.mark.parametrize(
    "transform", [Encrypt(KEY), ZStandard(1), Rot13Example()], ids=["encrypt", "zstd", "rot13"]
)
def test_memory_is_bounded(transform):
    sink, threads = Sink(), tk.get_num_threads()
    tk.set_num_threads(2)
    try:
        with transform.transform_to(sink) as stream:
            for _ in range(24):
                stream.write(np.random.default_rng(stream.tell()).bytes(1 << 20))
            assert len(sink.data) > 4 << 20
        source = Counting(sink.data)
        transform.transform_from(source).read(1)
        assert source.count < 2 << 20
    finally:
        tk.set_num_threads(threads)


@pytest.mark.parametrize("name", CHUNKED)
def test_flushed_data_can_be_read_before_the_end(name):
    sink = Sink()
    with CHUNKED[name].transform_to(sink) as stream:
        stream.write(b"so far")
        stream.flush()
        assert CHUNKED[name].transform_from(Source(sink.data)).read(6) == b"so far"


@every
def test_closed_streams_refuse_work(transform):
    source = io.BytesIO(transform.encode(b"x"))
    writer, reader = transform.transform_to(Sink()), transform.transform_from(source)
    assert writer.writable() and reader.readable() and isinstance(reader, io.IOBase)
    for stream in (writer, reader) * 2:
        stream.close()
    assert source.closed
    for call in (lambda: writer.write(b"x"), writer.flush, reader.read):
        with pytest.raises(ValueError, match="closed"):
            call()


@pytest.mark.parametrize("transform", [FloatPack(), ZStandard()], ids=repr)
def test_an_abandoned_stream_never_looks_complete(transform):
    failed, dropped = Sink(), Sink()
    with pytest.raises(KeyError), transform.transform_to(failed) as stream:
        stream.write(POOL)
        stream.flush()
        raise KeyError
    stream = transform.transform_to(dropped)
    stream.write(POOL)
    stream.flush()
    with pytest.warns(ResourceWarning, match="never closed"):
        del stream
        gc.collect()
    for sink in (failed, dropped):
        with pytest.raises(tk.CorruptCheckpointError, match="truncated"):
            transform.decode(sink.data)


def test_streams_go_one_way():
    with pytest.raises(io.UnsupportedOperation):
        Lz4().transform_to(Sink()).read(1)
    with pytest.raises(io.UnsupportedOperation):
        Lz4().transform_from(io.BytesIO()).write(b"x")


def test_arrays_and_tensors_are_buffers():
    array = weights(600).reshape(20, 30)
    tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    for value in (array, tensor, array.view(np.uint16)):
        assert FloatPack().decode(FloatPack().encode(value)) == array.tobytes()
    assert FloatPack().decode(FloatPack().encode(tensor[3:5])) == array[3:5].tobytes()
    for value in (array.T, tensor.T, array.view(np.uint16).T):
        with pytest.raises((ValueError, BufferError), match="contiguous"):
            FloatPack().encode(value)


def test_a_field_name_is_not_taken_for_an_object():
    assert Lz4().decode(Lz4().encode(np.zeros(2, [("O", "u1")]))) == bytes(2)


@pytest.mark.parametrize("size", [(128 << 10) + 1, 256 << 10, 1_300_000])
def test_slow_zstd_levels_go_block_by_block(size):
    pipeline = Pipeline([ZStandard(level=5)])
    for data in (noise(size), (POOL * 20)[:size]):
        assert pipeline.decode(pipeline.encode(data)) == data


def test_a_failed_stream_takes_no_more():
    output = io.BytesIO()
    stream = Lz4().transform_to(output)
    stream.write(b"lost")
    output.close()
    with pytest.raises(ValueError, match="closed file"):
        stream.flush()
    with pytest.raises(ValueError, match="earlier write"):
        stream.write(b"more")


@pytest.mark.parametrize("level", [1, 5])
def test_zstd_is_one_ordinary_frame(level):
    data, sink = POOL * 100, Sink()
    with ZStandard(level).transform_to(sink) as stream:
        for part in (data[:5_000_000], data[5_000_000:]):
            stream.write(part)
            stream.flush()
    assert zstandard.decompress(sink.data, max_output_size=len(data)) == data
    ours = bytes(ZStandard(level).encode(data))
    assert zstandard.decompress(ours) == data
    assert zstandard.get_frame_parameters(ours).has_checksum
    two_frames = zstandard.compress(data) + zstandard.compress(b"more")
    assert bytes(ZStandard().decode(two_frames)) == data + b"more"
    assert ZStandard().transform_from(Source(two_frames)).read() == data + b"more"


def test_descriptors():
    assert ZStandard().get_descriptor() == "stream.zstd/1"
    assert Rot13Example().get_descriptor() == "stream.rot13/1"
    nested = Pipeline([Pipeline([FloatPack(), Lz4()]), Rot13Example()])
    assert nested.get_descriptor() == (
        "stream.pipeline@tensorkeep/1."
        "stream.floatpack@tensorkeep/1+stream.lz4@tensorkeep/1+stream.rot13/1"
    )
    for transform in TRANSFORMS.values():
        name = transform.registry_name()
        assert type(registry().from_descriptor_list([f"{name}/1."])[0]) is type(transform)
        for unknown in (f"{name}/2", f"{name}/10", name, f"x{name}/1"):
            with pytest.raises(ValueError, match="Unknown extension"):
                registry().from_descriptor_list([unknown])
    with pytest.raises(ValueError, match=r"stream\.rot13"):
        ExtensionRegistry().from_descriptor_list([nested.get_descriptor()])


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: Encrypt(b"short"), ValueError, "32 bytes"),
        (lambda: Encrypt("x" * 32), TypeError, "not str"),
        (lambda: ExtensionRegistry(key=32), TypeError, "not int"),
        (lambda: Pipeline([Encrypt(KEY), Encrypt(KEY)]), ValueError, "only once"),
        (lambda: Pipeline([FloatPack]), TypeError, "the class FloatPack"),
        (lambda: Pipeline(FloatPack()), TypeError, "a list of transforms"),
        (lambda: Lz4().encode(np.array([None])), TypeError, "Python objects"),
        (lambda: Lz4().encode(np.zeros(1, "i8,O")), TypeError, "Python objects"),
        (lambda: Pipeline([], chunk_size=5000), ValueError, "power of two"),
        (lambda: ZStandard(level=23), ValueError, "levels"),
        (lambda: Lz4().transform_from(io.StringIO()), TypeError, "binary"),
    ],
)
def test_bad_arguments(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_keys_stay_out_of_sight():
    key = b"correct horse battery staple!!!!"
    pipeline = Pipeline([FloatPack(), Encrypt(key)])
    holders = (pipeline, Encrypt(key), ExtensionRegistry(key))
    shown = pipeline.get_descriptor() + "".join(f"{it!r}{vars(it)}" for it in holders)
    assert "horse" not in shown and key.hex() not in shown
    first, second = (bytes(pipeline.encode(key * 100)) for _ in range(2))
    assert key not in first and first[-30:] != second[-30:]
    assert pickle.loads(pickle.dumps(pipeline)).decode(first) == key * 100


def test_a_newer_extension_reads_its_older_version():
    class Newer(Rot13Example):
        @staticmethod
        def from_descriptor(version):
            return Newer()

        def get_descriptor(self):
            return "stream.rot13/2+more%"

    known = ExtensionRegistry()
    known.register(Newer)
    for writer in (Pipeline([Rot13Example(), Lz4()]), Pipeline([Newer(), Lz4()])):
        (reader,) = known.from_descriptor_list([writer.get_descriptor()])
        assert reader.decode(writer.encode(b"Text")) == b"Text"


@pytest.mark.parametrize(("base", "args"), [(Lz4, ()), (Encrypt, (KEY,)), (Pipeline, ([Lz4()],))])
def test_a_changed_built_in_is_a_stage_only_under_its_own_name(base, args):
    class Changed(base):
        def transform_to(self, output):
            return super().transform_to(Rot13Example().transform_to(output))

        def transform_from(self, input):
            return super().transform_from(Rot13Example().transform_from(input))

    class Named(Changed):
        @staticmethod
        def registry_name():
            return "stream.mine"

    with pytest.raises(ValueError, match="registry_name of its own"):
        Pipeline([Changed(*args)])
    pipeline = Pipeline([Named(*args)])
    assert "stream.mine" in pipeline.get_descriptor()
    assert pipeline.decode(pipeline.encode(POOL)) == POOL


def test_a_python_stage_fails_as_itself():
    class Failing(Rot13Example):
        def transform_to(self, output):
            raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine"):
        Pipeline([Lz4(), Failing()], chunk_size=CHUNK).encode(POOL)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("transform", [Encrypt(KEY), ZStandard()], ids=repr)
def test_a_forked_child_cannot_continue_a_stream(transform):
    with transform.transform_to(Sink()) as stream:
        stream.write(bytes(40 << 20))
        if (child := os.fork()) == 0:
            status = 1
            try:
                stream.flush()
            except ValueError:
                status = int(transform.decode(transform.encode(POOL * 50)) != POOL * 50)
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0


def test_needs_no_torch_or_numpy():
    code = """
import sys
from tensorkeep import testing, transforms
assert transforms.FloatPack().decode(transforms.FloatPack().encode(b"abc")) == b"abc"
testing.with_temp_dir(lambda self: None)(testing.Rot13Example())
assert not {"torch", "numpy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
