"""A record's checksum is put together from more pieces than are kept apart."""

import numpy as np
import pytest

import tensorkeep as tk


@pytest.mark.parametrize("overlap", [0, 100])
def test_damage_is_found_in_whichever_piece(tmp_path, overlap):
    whole = np.arange(300_000, dtype="f4")
    starts = np.random.default_rng(0).permutation(range(0, whole.size, 1000))
    views = {f"v{start}": whole[start : start + 1000 + overlap] for start in starts}
    tk.save(views, source := tmp_path / "a.pt", durable=False)
    tk.convert(source, target := tmp_path / "b.safetensors", durable=False)
    np.testing.assert_equal(tk.load(target), views)
    sound = source.read_bytes()
    for place in (0, *starts[[0, 150, -1]], whole.size - 4):
        source.write_bytes(sound.replace(whole[place : place + 4].tobytes(), b"\1" * 16))
        with pytest.raises(tk.ChecksumError):
            tk.convert(source, target, durable=False)
