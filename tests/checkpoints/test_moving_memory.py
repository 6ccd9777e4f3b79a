"""Saves, snapshots and loads while another thread shares or resizes a torch storage."""

import contextlib
import io
import os
import threading

import pytest

import tensorkeep as tk

torch = pytest.importorskip("torch")

from tensorkeep._storage.holding import swap_memory, while_held, write_held  # noqa: E402

# The allocator unmaps a block this large when it is freed, so a stale read crashes.
COUNT = 9 << 20


def values():
    return torch.arange(COUNT, dtype=torch.int32)


def loaded_by_us():
    tk.save(values(), file := io.BytesIO())
    return tk.load(file.getvalue(), framework="torch")


KINDS = {
    "plain": values,
    "numpy": lambda: torch.from_numpy(values().numpy().copy()),
    "loaded": loaded_by_us,
    "shared": lambda: values().share_memory_(),
}
MOVES = {
    "share": lambda tensor: tensor.share_memory_(),
    "share by name": lambda tensor: tensor.untyped_storage()._share_filename_cpu_(),
    "free": lambda tensor: tensor.untyped_storage().resize_(0),
}
NEEDS_SWAP = "this torch cannot lend its memory, so it neither refuses resizing nor shares at once"


def skip_if_it_needs_swap(kind, move):
    if (
        swap_memory is None
        and (kind in ("numpy", "loaded")) != (move == "free")
        and kind != "shared"
    ):
        pytest.skip(NEEDS_SWAP)


def on_another_thread(action):
    def run():
        # torch refuses to resize a storage that is in use.
        with contextlib.suppress(RuntimeError):
            action()

    (thread := threading.Thread(target=run)).start()
    thread.join()


class Meddling(io.BytesIO):
    """Has another thread act at the first large read, or at the first write."""

    def __init__(self, action, data=b""):
        super().__init__(data)
        self.actions = [action]

    def write(self, data):
        if self.actions:
            on_another_thread(self.actions.pop())
        return super().write(data)

    def read(self, count=-1):
        if self.actions and count >= 256 << 10:
            on_another_thread(self.actions.pop())
        return super().read(count)


class ActsWhenPickled:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        on_another_thread(self.action)
        return list, ()


@pytest.mark.parametrize("format", ["torch", "safetensors", "tk"])
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_move_during_a_write_leaves_the_values_right(kind, move, format):
    skip_if_it_needs_swap(kind, move)
    tensor = KINDS[kind]()
    tk.save({"w": tensor}, file := Meddling(lambda: MOVES[move](tensor)), format=format)
    assert not file.actions
    assert torch.equal(tk.load(file.getvalue(), framework="torch")["w"], values())


@pytest.mark.parametrize("kind", KINDS)
def test_a_move_that_the_save_does_not_wait_for(kind):
    tensor = KINDS[kind]()
    mover = threading.Thread(target=tensor.share_memory_)
    tk.save(tensor, file := Meddling(lambda: (mover.start(), mover.join(0.5))))
    mover.join()
    assert tensor.is_shared() and torch.equal(tensor, values())
    assert torch.equal(tk.load(file.getvalue(), framework="torch"), values())
    assert not torch.storage._share_memory_map


def save_with(api, state, folder):
    if api == "Checkpointer":
        with tk.Checkpointer(folder) as checkpointer:
            return checkpointer.save(1, state).result()
    tk.save(state, folder / api)
    return folder / api


@pytest.mark.parametrize("api", ["a.pt", "a.tk", "Checkpointer"])
def test_a_move_between_two_views_keeps_them_shared(api, tmp_path):
    tensor = values()
    state = {"a": tensor, "move": ActsWhenPickled(tensor.share_memory_), "b": tensor[5:]}
    saved = tk.load(save_with(api, state, tmp_path), framework="torch")
    assert tensor.is_shared()
    assert torch.equal(saved["a"], values())
    assert saved["b"].data_ptr() == saved["a"][5:].data_ptr()


@pytest.mark.parametrize("api", ["a.pt", "a.tk", "Checkpointer"])
def test_a_storage_freed_before_the_write_is_an_error_and_the_old_file_stays(api, tmp_path):
    path, tensor = save_with(api, {"w": torch.ones(2)}, tmp_path), values()
    state = {"w": tensor, "move": ActsWhenPickled(lambda: MOVES["free"](tensor))}
    with pytest.raises(RuntimeError, match="was resized"):
        save_with(api, state, tmp_path)
    assert tk.load(path)["w"].tolist() == [1, 1]


def test_the_dcp_writer_follows_a_move(tmp_path):
    import torch.distributed.checkpoint as dcp

    from tensorkeep.distributed import Writer

    state = {"a": values(), "b": values()}

    class Sharing(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            if item.index.fqn == "b":
                state["a"].share_memory_()
            return super().resolve_data(item)

    dcp.save(state, storage_writer=Writer(tmp_path), planner=Sharing(), no_dist=True)
    assert torch.equal(tk.load(tmp_path, framework="torch")["a"], values())


@pytest.mark.parametrize("fails", [False, True])
def test_a_save_leaves_the_storage_as_it_was(fails):
    tensor = values()
    address, file = tensor.data_ptr(), io.BytesIO()
    if fails:
        file.close()
    with pytest.raises(ValueError, match="closed") if fails else contextlib.nullcontext():
        tk.save({"w": tensor, "view": tensor[1:]}, file)
    assert tensor.add_(1).data_ptr() == address
    assert torch.equal(tensor.resize_(COUNT + 99).sub_(1)[:COUNT], values())


def test_a_write_during_a_save_does_not_move_the_tensor():
    tensor = values()
    address = tensor.data_ptr()
    tk.save(tensor, Meddling(tensor.zero_))
    assert tensor.data_ptr() == address
    assert not tensor.any()


def test_a_shared_tensor_stays_shared_during_a_save():
    tensor, seen = values().share_memory_(), []
    address = tensor.data_ptr()
    tk.save(tensor, Meddling(lambda: seen.append(tensor.share_memory_().data_ptr())))
    assert seen == [address]


def test_saves_that_overlap_hold_the_storage_until_the_last_ends():
    tensor = values()

    def save_and_share():
        tk.save(tensor, io.BytesIO())
        tensor.share_memory_()

    tk.save(tensor, file := Meddling(save_and_share))
    assert tensor.is_shared()
    assert torch.equal(tk.load(file.getvalue(), framework="torch"), values())


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("kind", KINDS)
def test_load_into_fills_a_tensor_that_moves(kind, move):
    skip_if_it_needs_swap(kind, move)
    tk.save({"w": values()}, saved := io.BytesIO())
    tensor = KINDS[kind]().zero_()
    source = Meddling(lambda: MOVES[move](tensor), saved.getvalue())
    if (kind, move) == ("shared", "free"):
        with pytest.raises(RuntimeError, match="storage of size 0"):
            tk.load_into({"w": tensor}, source)
    else:
        tk.load_into({"w": tensor}, source)
        assert not source.actions
        assert torch.equal(tensor, values())


def test_held_memory_outlives_a_move():
    array = (tensor := values()).numpy()
    assert while_held([tensor], lambda: (tensor.share_memory_(), array[-1])[1]) == COUNT - 1


def test_a_write_waits_for_a_move_that_has_begun():
    tensor = torch.zeros(COUNT, dtype=torch.int32)
    mover = threading.Thread(target=tensor.share_memory_)

    def write():
        if mover.ident is None:
            mover.start()
        tensor[:4] = 7

    write_held([tensor], write)
    mover.join()
    assert tensor[:4].tolist() == [7] * 4


def test_an_array_made_during_a_save_still_bars_resizing():
    tensor, arrays = values(), []
    tk.save(tensor, Meddling(lambda: arrays.append(tensor.numpy())))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert arrays[0][-1] == COUNT - 1


def test_older_views_and_passing_ones_do_not_bar_resizing():
    view = (tensor := values())[:2]
    tk.save([tensor, view], Meddling(lambda: tensor[1:].sum()))
    assert tensor.untyped_storage().resizable()


def test_a_child_forked_during_a_save_can_resize():
    tensor, statuses = torch.arange(8), []

    def fork():
        if (child := os.fork()) == 0:
            try:
                os._exit(tensor.resize_(99)[:8].tolist() != list(range(8)))
            finally:
                os._exit(2)
        statuses.append(os.waitpid(child, 0)[1])

    tk.save(tensor, Meddling(fork))
    assert statuses == [0]


@pytest.mark.parametrize("step", [1, 2])
def test_a_failed_load_does_not_bar_resizing(step):
    tk.save([torch.full((4,), 0x61616161, dtype=torch.int32)], file := io.BytesIO())
    target = torch.zeros(4 * step, dtype=torch.int32)[::step]
    with pytest.raises(tk.ChecksumError):
        tk.load_into([target], file.getvalue().replace(b"a" * 16, b"b" * 16))
    assert target.untyped_storage().resizable()
