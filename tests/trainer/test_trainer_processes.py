"""Trainers in real processes: killed, and under DDP."""

import functools
import os
import pathlib
import runpy
import signal
import socket

import pytest
import torch
import transformers
from tiny_runs import Samples, Stream, bits, exit_codes, lora, names, on, start, train

from tensorkeep.transformers import _deferred, _folders, _integrity

# Each is called once in a save, or in a replacement of a checkpoint.
MOMENTS = {
    "staging": (transformers.Trainer, "_save_rng_state"),
    "writing": (_deferred.DeferredWrites, "write"),
    "sealing": (_integrity, "seal"),
    "publishing": (_folders, "publish"),
    "pruning": (_folders, "obsolete"),
    "removing": (_folders.Workspace, "discard"),
}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(folder, moment):
    owner, name = MOMENTS[moment]
    original, calls = getattr(owner, name), []

    def deadly(*args):
        result = original(*args)
        calls.append(args)
        return die() if len(calls) == 3 else result

    setattr(owner, name, deadly)
    train(folder, save_total_limit=1)


@pytest.mark.filterwarnings("error:resuming from")
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_kill_leaves_only_whole_checkpoints(tmp_path, moment):
    assert exit_codes(start(train_until_killed, tmp_path / "a", moment)) == [-signal.SIGKILL]
    resumed = train(tmp_path / "a", True, save_total_limit=1)
    assert bits(resumed) == bits(train(tmp_path / "whole", save_strategy="no"))
    assert names(tmp_path / "a") == ["checkpoint-8"]


def replace_until_killed(folder):
    def publish(workspace, name):
        (folder / name).rename(folder / f".{name}.replaced")
        die()

    trainer = train(folder, max_steps=1)
    _folders.publish = publish
    trainer._save_checkpoint(trainer.model, None)


def test_a_kill_between_the_renames_of_a_replacement(tmp_path):
    assert exit_codes(start(replace_until_killed, tmp_path)) == [-signal.SIGKILL]
    assert train(tmp_path, True, max_steps=2).state.global_step == 2
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-2"]


PLAIN_STREAM = functools.partial(Stream, 24, augments=False)
JOBS = {
    "full": {"dataloader_num_workers": 1},
    "peft": {"model": lora},
    "stream": {"data": functools.partial(Stream, 21)},
    "own streams": {"data": Stream, "accelerator_config": {"dispatch_batches": False}},
    "unseeded sampler": {"accelerator_config": {"use_seedable_sampler": False}},
}


def run_job(function, *args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return exit_codes(*(start(as_rank, rank, port, function, args) for rank in range(2)))


def as_rank(rank, port, function, args):
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        WORLD_SIZE="2",
        LOCAL_WORLD_SIZE="2",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
    )
    function(rank, *args)


def resume_each_job(rank, folder):
    for name, options in JOBS.items():
        whole = train(folder / name, max_steps=5, **options)
        assert whole.args.world_size == 2
        for step in (1, 3):
            checkpoint = folder / name / f"checkpoint-{step}"
            assert bits(train(folder / "b", checkpoint, max_steps=5, **options)) == bits(whole), (
                name
            )
    for data in (functools.partial(Samples, augments=False), PLAIN_STREAM):
        stock = train(folder / "c", data=data, cls=transformers.Trainer, save_strategy="no")
        assert bits(train(folder / "c", data=data, save_strategy="no")) == bits(stock)

    def read(state, _):
        assert (folder / f"d/checkpoint-{state.global_step}/rng_state_1.pth").exists()

    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    callbacks = [on(save=read)] if rank else []
    train(folder / "d", max_steps=3, save_total_limit=1, callbacks=callbacks, **best)


def test_ddp_resumes_exactly(tmp_path):
    assert run_job(resume_each_job, tmp_path) == [0, 0]
    assert len(names(tmp_path / "d")) == 1


def die_in_fourth_step(rank, folder):
    train(folder, callbacks=[on(step_end=lambda state, _: state.global_step == 4 and die())])


def resume_and_compare(rank, folder):
    assert bits(train(folder / "a", True)) == bits(train(folder / "whole", save_strategy="no"))


def test_ddp_falls_back_as_one_after_a_kill(tmp_path):
    assert run_job(die_in_fourth_step, tmp_path / "a") == [-signal.SIGKILL] * 2
    (tmp_path / "a" / names(tmp_path / "a")[-1] / "rng_state_1.pth").unlink()
    assert run_job(resume_and_compare, tmp_path) == [0, 0]
    assert names(tmp_path / "a") == [f"checkpoint-{step}" for step in range(1, 9)]


def run_recipe(rank, folder, last_step):
    example = pathlib.Path(__file__).parents[2] / "examples/train_accelerate.py"
    steps = []

    def after_step(step):
        steps.append(step)
        if step == last_step:
            die()

    model = runpy.run_path(str(example))["train"](folder, after_step)
    torch.save((steps[0], bits(model)), f"{folder}-{rank}.pt")


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_accelerate_recipe_resumes_exactly(tmp_path, ranks):
    def run(*args):
        return run_job(run_recipe, *args) if ranks == 2 else exit_codes(start(run_recipe, 0, *args))

    assert run(tmp_path / "whole", None) == [0] * ranks
    assert run(tmp_path / "killed", 7) == [-signal.SIGKILL] * ranks
    assert run(tmp_path / "killed", None) == [0] * ranks
    (_, expected), (first, found) = (
        torch.load(tmp_path / f"{n}-0.pt") for n in ("whole", "killed")
    )
    assert first in (7, 8)
    assert found == expected
