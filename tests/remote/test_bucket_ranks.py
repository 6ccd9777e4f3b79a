"""`Writer` and `Reader` in a bucket, and a job of two ranks."""

import contextlib
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from remote_states import KIB, MIB, bytes_sent, is_same, output_of, python, weights

import tensorkeep as tk
from tensorkeep.distributed import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def tensors(seed):
    return {k: torch.from_numpy(v) for k, v in weights(8 * MIB, seed, count=32).items()}


def test_a_folder_from_the_writer_opens_in_torch(bucket, tmp_path):
    for seed in (1, 2):
        dcp.save(
            tensors(seed), storage_writer=Writer(bucket.url("d"), storage_options=bucket.options)
        )
    dcp.load(state := tensors(0), checkpoint_id=bucket.get_folder("d", tmp_path))
    assert is_same(state, tensors(2))
    assert len(list(tmp_path.glob("*.distcp"))) == 1


def test_the_reader_fetches_a_folder_from_torch_once(bucket, relay, tmp_path):
    dcp.save(tensors(1), checkpoint_id=tmp_path)
    bucket.put_folder("d", tmp_path)
    reader = Reader(bucket.url("d"), storage_options=relay.options)
    dcp.load(state := tensors(0), storage_reader=reader)
    assert is_same(state, tensors(1))
    assert bytes_sent(relay.log) <= 1.1 * 8 * MIB and len(relay.log) <= 80


@pytest.mark.server("any")
def test_the_reader_opens_its_items_side_by_side(bucket, relay):
    writer = Writer(bucket.url("d"), storage_options=bucket.options)
    dcp.save(tensors(1), storage_writer=writer)
    short_reads, enough = [], threading.Event()

    def is_short(request):
        first, last = request.headers.get("Range", "bytes=0-99999")[6:].split("-")
        return request.path.endswith(".distcp") and int(last) - int(first) < 32 * KIB

    def hold(request):
        short_reads.append(request)
        if len(short_reads) >= 16:
            enough.set()
        if not enough.wait(20):
            relay.inject("403")

    relay.inject(hold, when=is_short)
    reader = Reader(bucket.url("d"), storage_options=relay.options)
    dcp.load(state := tensors(0), storage_reader=reader)
    assert is_same(state, tensors(1))


JOB = """
import warnings
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from tensorkeep.distributed import Reader, Writer

rank, rendezvous, url = int(sys.argv[1]), sys.argv[2], sys.argv[3]
warnings.filterwarnings("error", module="tensorkeep")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))

def state_at(step):
    halves = {k: torch.from_numpy(v).chunk(2)[rank] for k, v in weights(4 * MIB, step).items()}
    return {k: DTensor.from_local(v, mesh, [Shard(0)]) for k, v in halves.items()}

def holds(state, step):
    return all(torch.equal(state[k].to_local(), v.to_local()) for k, v in state_at(step).items())

dcp.save(state_at(9), storage_writer=Writer(url + "dcp"))
dcp.load(state := state_at(0), storage_reader=Reader(url + "dcp"))
assert holds(state, 9)

old = tk.Checkpointer(url + "run", keep=2)
for step in (1, 2, 3, 3):
    old.save(step, state_at(step))
old.wait()
with tk.Checkpointer(url + "run", keep=2) as new:
    assert new.restore(state) == 3 and holds(state, 3)
    try:
        old.save(3, state_at(8))
        old.close()
    except Exception as error:
        assert "taken over" in str(error), error
    else:
        raise AssertionError("the replaced job saved")
    assert new.steps() == [2, 3]
    assert new.restore(state) == 3 and holds(state, 3)
    new.save(4, state_at(4))
dist.destroy_process_group()
"""


@pytest.mark.server("any")
def test_a_job_of_two_ranks_saves_and_resumes_through_faults(bucket, relay, use, tmp_path):
    use(relay)
    relay.inject_at_random({"503": 0.02, "reset": 0.02, "drop": 0.02, "cut": 0.02})
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(python(JOB, rank, tmp_path / "rendezvous", bucket.url()))
            for rank in range(2)
        ]
        for rank in ranks:
            output_of(rank)
    use(bucket)
    assert is_same(tk.load(bucket.url("dcp")), weights(4 * MIB, 9))
    assert {key.split("/")[1] for key in bucket.keys("run/step")} == {
        "step-000000003",
        "step-000000004",
    }
    state = {k: torch.from_numpy(v) for k, v in weights(4 * MIB).items()}
    with tk.Checkpointer(bucket.url("run"), read_only=True) as alone:
        assert alone.restore(state, generators=False) == 4
        assert is_same(state, weights(4 * MIB, 4))
        bucket.delete("run/step-000000004/.metadata")
        with pytest.warns(UserWarning, match="step-000000004"):
            assert alone.restore(state, generators=False) == 3
