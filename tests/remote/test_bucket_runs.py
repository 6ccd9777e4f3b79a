"""A Checkpointer's run in a bucket."""

import warnings

import pytest
from remote_states import KIB, MIB, MULTIPART, blank, is_same, weights

import tensorkeep as tk
from tensorkeep.transforms import Encrypt, FloatPack

IMPATIENT = {"retry_timeout": "1s", "max_retries": 1}


def state_at(step, size=64 * KIB):
    return weights(size, seed=step)


def checkpointer(bucket, way=None, **options):
    options.setdefault("storage_options", (way or bucket).options)
    return tk.Checkpointer(bucket.url("run"), **options)


def save(checkpoints, *steps, size=64 * KIB):
    for step in steps:
        checkpoints.save(step, state_at(step, size)).result()


def restored(checkpoints, size=64 * KIB):
    state = blank(state_at(0, size))
    step = checkpoints.restore(state)
    assert step is None or is_same(state, state_at(step, size))
    return step


def step_keys(bucket):
    return [key.removeprefix("run/") for key in bucket.keys("run/step-")]


@pytest.mark.parametrize(
    "options", [{}, {"snapshot": "none"}, {"transforms": [FloatPack(), Encrypt(bytes(32))]}]
)
def test_a_run_resumes(bucket, options):
    with warnings.catch_warnings(action="error"):
        with checkpointer(bucket, keep=2, **options) as checkpoints:
            assert restored(checkpoints) is None
            save(checkpoints, 1, 2)
            save(checkpoints, 3, size=MULTIPART)
            assert checkpoints.path(3) == bucket.url(f"run/{step_keys(bucket)[-1]}")
        with checkpointer(bucket, **options) as checkpoints:
            assert checkpoints.steps() == [2, 3] and restored(checkpoints, MULTIPART) == 3


@pytest.mark.parametrize("size", [64 * KIB, MULTIPART])
def test_a_replaced_writer_commits_and_prunes_nothing(bucket, size):
    old = checkpointer(bucket, keep=1)
    save(old, 1)
    with checkpointer(bucket) as new:
        assert restored(new) == 1
        with pytest.raises(tk.CheckpointError, match="taken over"):
            save(old, 2, size=size)
        assert new.steps() == [1] and not bucket.unfinished_uploads()
        with pytest.raises(tk.CheckpointError, match="taken over"):
            old.close()
        save(new, 2)
        assert restored(new) == 2


def test_a_writer_that_is_replaced_while_it_uploads_commits_nothing(bucket, relay):
    old, new = checkpointer(bucket, relay, keep=1), checkpointer(bucket)
    save(old, 1)
    relay.inject(lambda _: new.__enter__(), when=lambda r: r.is_part, skip=2, times=1)
    old.save(2, state_at(2, MULTIPART))
    with pytest.raises(tk.CheckpointError, match="taken over"):
        old.close()
    assert new.steps() == [1]
    new.close()


def test_a_writer_that_is_replaced_as_it_commits_prunes_nothing(bucket, relay):
    old, new = checkpointer(bucket, relay, keep=1), checkpointer(bucket)
    save(old, 1)
    relay.inject(lambda _: new.__enter__(), when=lambda r: r.method == "PUT", times=1)
    save(old, 2)
    old.save(3, state_at(3))
    with pytest.raises(tk.CheckpointError, match="taken over"):
        old.close()
    assert new.steps() == [1, 2]
    new.close()


def test_a_reader_does_not_take_over(bucket, relay):
    with checkpointer(bucket) as writer:
        save(writer, 1)
        with checkpointer(bucket, relay, read_only=True) as reader:
            assert restored(reader) == 1
        assert {request.method for request in relay.log} <= {"GET", "HEAD"}
        save(writer, 2)


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("earlier_run", [False, True])
def test_a_claim_whose_reply_is_lost_holds(bucket, relay, earlier_run, skip):
    if earlier_run:
        checkpointer(bucket).__enter__().close()
    relay.inject("drop", when=lambda request: request.method == "PUT", times=1, skip=skip)
    with warnings.catch_warnings(action="error"), checkpointer(bucket, relay) as checkpoints:
        save(checkpoints, 1)
        assert restored(checkpoints) == 1


def test_a_store_that_ignores_conditions_gets_a_warning(bucket, relay):
    relay.ignore_conditions = True
    with checkpointer(bucket, relay, read_only=True):
        pass
    with (
        pytest.warns(UserWarning, match="ignores conditional writes") as caught,
        checkpointer(bucket, relay, keep=1) as checkpoints,
    ):
        save(checkpoints, 1, 2)
        assert checkpoints.steps() == [2]
    assert len(caught) == 1


def test_retention_keeps_what_it_keeps_on_a_disk(bucket, tmp_path):
    rules = {"keep": 2, "keep_every": 4, "keep_best": 1}
    bucket.put("run/notes.txt", b"mine")
    bucket.put("run/step-000000002/sample.png", b"mine")
    found = []
    for make in (lambda: checkpointer(bucket, **rules), lambda: tk.Checkpointer(tmp_path, **rules)):
        for steps in (range(1, 6), range(6, 11)):
            with make() as checkpoints:
                for step in steps:
                    checkpoints.save(step, state_at(step), score=abs(step - 3))
        found.append((checkpoints.steps(), checkpoints.best_step()))
    assert found[0] == found[1] == ([3, 4, 8, 9, 10], 3)
    assert bucket.get("run/notes.txt") == bucket.get("run/step-000000002/sample.png") == b"mine"


def test_a_restore_falls_back_past_damage(bucket):
    with checkpointer(bucket) as checkpoints:
        save(checkpoints, 1, 2, 3)
    for name, spoil in zip(
        step_keys(bucket)[1:],
        (lambda data: data[:-100], lambda data: data[:5000] + bytes(9) + data[5009:]),
        strict=True,
    ):
        bucket.put(f"run/{name}", spoil(bucket.get(f"run/{name}")))
    with checkpointer(bucket) as checkpoints, pytest.warns(UserWarning, match="resuming"):
        assert restored(checkpoints) == 1


@pytest.mark.server("any")
@pytest.mark.parametrize("fault", ["503", "403", "reset"])
@pytest.mark.parametrize("skip", [0, 2])
def test_a_restore_does_not_fall_back_past_a_fault(bucket, relay, fault, skip):
    with checkpointer(bucket) as checkpoints:
        save(checkpoints, 1, 2, size=4 * MIB)
    relay.inject(fault, when=lambda request: "step-000000002" in request.path, skip=skip)
    with (
        checkpointer(bucket, storage_options=relay.options | IMPATIENT) as checkpoints,
        pytest.raises(OSError, match="step-000000002"),
    ):
        restored(checkpoints, 4 * MIB)


@pytest.mark.server("any")
def test_a_listing_that_fails_is_not_an_empty_run(bucket, relay):
    relay.inject("403")
    with pytest.raises(PermissionError):
        restored(checkpointer(bucket, relay, read_only=True))


@pytest.mark.server("any")
def test_a_step_that_cannot_be_read_is_not_pruned(bucket, relay):
    with checkpointer(bucket) as checkpoints:
        save(checkpoints, 1)
    relay.inject("403", when=lambda request: "step-000000001" in request.path)
    with checkpointer(bucket, relay, keep=1) as checkpoints:
        save(checkpoints, 2)
        assert checkpoints.steps() == [1, 2]


@pytest.mark.server("any")
@pytest.mark.parametrize("rules", [{"keep": 2}, {"keep": 2, "keep_every": 2}, {}])
def test_requests_do_not_grow_with_the_run(bucket, relay, rules):
    def requests_of_a_restart(step):
        relay.take_log()
        with checkpointer(bucket, relay, **rules) as checkpoints:
            assert restored(checkpoints) == step - 1
            save(checkpoints, step, step + 1)
        return len(relay.log)

    counts = []
    for steps in (range(4), range(6, 30)):
        with checkpointer(bucket, **rules) as checkpoints:
            save(checkpoints, *steps)
        counts.append(requests_of_a_restart(steps.stop))
    assert counts[1] <= counts[0]
