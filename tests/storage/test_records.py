"""`_write_file` and `_set_from_file` on real files, with torch on the other side."""

import os

import pytest
import torch

import tensorkeep as tk

PAIRS = [(tk, torch), (torch, tk), (tk, tk)]


@pytest.mark.parametrize(("writer", "reader"), PAIRS)
def test_records_follow_buffered_bytes(writer, reader, tmp_path):
    with open(tmp_path / "records", "wb") as file:
        file.write(b"head")
        file.flush()
        writer.UntypedStorage([1, 2, 3, 4])._write_file(file, True, True, 2)
        writer.UntypedStorage([5, 6])._write_file(file, True, True, 1)
        file.write(b"tail")
    with open(tmp_path / "records", "rb") as file:
        assert file.read(4) == b"head"
        first = reader.UntypedStorage(4)._set_from_file(file, file.tell(), True, 2)
        second = reader.UntypedStorage(2)._set_from_file(file, file.tell(), True, 1)
        assert (first.tolist(), second.tolist(), file.read()) == ([1, 2, 3, 4], [5, 6], b"tail")


def test_records_through_descriptors():
    source, sink = os.pipe()
    for _ in range(2):
        tk.ShortStorage([7, 8])._write_file(sink, True, True, 2)
    os.close(sink)
    assert tk.UntypedStorage._new_with_file(source, 2).tolist() == [7, 0, 8, 0]
    assert tk.ShortStorage(2)._set_from_file(source, None, True, 2).tolist() == [7, 0, 8, 0]
    with pytest.raises(RuntimeError, match="end of file"):
        tk.UntypedStorage._new_with_file(source, 2)
    os.close(source)


def test_a_record_with_an_absurd_size_is_an_error(tmp_path):
    (tmp_path / "record").write_bytes(b"\xff" * 8)
    with open(tmp_path / "record", "rb") as file, pytest.raises((RuntimeError, ValueError)):
        tk.UntypedStorage._new_with_file(file, 4)
