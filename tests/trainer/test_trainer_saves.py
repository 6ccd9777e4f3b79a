"""What a Trainer's saves leave on the disk, and when."""

import functools
import json
import os
import shutil
import threading
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from tiny_runs import Samples, bits, gpt2, lora, make, names, on, train
from transformers.trainer_jit_checkpoint import CheckpointManager

import tensorkeep as tk
from tensorkeep._operations import manifests
from tensorkeep.transformers import Trainer, TrainerMixin, _deferred, _integrity

OURS = {"tensorkeep.json", "data_state_0.pt"}


def checkpoints(*steps):
    return sorted(f"checkpoint-{step}" for step in steps)


@pytest.fixture
def gate(monkeypatch):
    """No checkpoint is sealed, and so none appears, while this is clear."""
    event, seal = threading.Event(), _integrity.seal
    monkeypatch.setattr(_integrity, "seal", lambda folder: event.wait(60) and seal(folder))
    event.set()
    return event


@pytest.mark.parametrize("model", [gpt2, lora])
def test_the_folder_is_the_stock_one(tmp_path, model, monkeypatch):
    options = {"model": model, "max_steps": 2, "dataloader_num_workers": 1}
    train(tmp_path / "stock", cls=transformers.Trainer, **options)
    deferred, write = [], _deferred.DeferredWrites.write

    def spy(self, folder):
        before = set(folder.names())
        size = write(self, folder)
        deferred.append(set(folder.names()) - before)
        return size

    monkeypatch.setattr(_deferred.DeferredWrites, "write", spy)
    train(tmp_path / "ours", **options)
    stock, ours = (tmp_path / name / "checkpoint-1" for name in ("stock", "ours"))
    assert set(names(ours)) == set(names(stock)) | OURS
    weights = "model.safetensors" if model is gpt2 else "adapter_model.safetensors"
    assert deferred == [{weights, "optimizer.pt"}] * 2
    same = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(
        *(safetensors.torch.load_file(f / weights) for f in (stock, ours)), **same
    )
    first, second = (torch.load(folder / "optimizer.pt") for folder in (stock, ours))
    torch.testing.assert_close(first["state"], second["state"], **same)
    assert first["param_groups"] == second["param_groups"]
    assert (ours / "trainer_state.json").read_text() == (stock / "trainer_state.json").read_text()


def test_from_pretrained_opens_it(tmp_path):
    trainer = train(tmp_path, max_steps=1)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    assert bits(loaded) == bits(trainer)


def test_training_goes_on_and_nothing_is_pruned_until_the_save_is_whole(tmp_path, gate):
    seen = []

    def watch(state, _):
        if state.global_step == 4:
            while not (tmp_path / "checkpoint-2").exists():
                os.sched_yield()
            gate.clear()
        if state.global_step == 5:
            seen.extend(name for name in names(tmp_path) if not name.startswith("."))
            gate.set()

    whole = train(tmp_path, callbacks=[on(step_end=watch)], save_steps=2, save_total_limit=1)
    assert seen == checkpoints(2)
    assert names(tmp_path) == checkpoints(8)
    assert not any("tensorkeep" in type(it).__module__ for it in whole.callback_handler.callbacks)


def test_the_next_step_waits_for_the_copy_of_the_optimizer(tmp_path, monkeypatch):
    def damp(optimizer, *_):
        for state in optimizer.state.values():
            state["exp_avg"].mul_(0.5)

    class Damping(Trainer):
        """A hook of the step changes the state too."""

        def create_optimizer(self, *args, **kwargs):
            optimizer = super().create_optimizer(*args, **kwargs)
            optimizer.register_step_pre_hook(damp)
            return optimizer

    run = functools.partial(train, cls=Damping, max_steps=3)
    whole = run(tmp_path / "a")
    is_waiting = threading.Event()
    writes = _deferred.DeferredWrites
    write, wait = writes.write, writes._wait_for_copy

    def late_write(self, folder):
        assert folder.name != "checkpoint-2" or is_waiting.wait(60)
        return write(self, folder)

    monkeypatch.setattr(writes, "write", late_write)
    monkeypatch.setattr(writes, "_wait_for_copy", lambda self, *_: is_waiting.set() or wait(self))
    run(tmp_path / "b", save_steps=2)
    assert bits(run(tmp_path / "c", tmp_path / "b/checkpoint-2")) == bits(whole)


def test_callbacks_find_the_folder_and_may_change_it(tmp_path):
    def edit(state, _):
        folder = tmp_path / f"checkpoint-{state.global_step}"
        assert (folder / "model.safetensors").exists() and (folder / "early.txt").exists()
        (folder / "training_args.bin").unlink()
        (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")

    def write_early(state, _):
        folder = tmp_path / f"checkpoint-{state.global_step}"
        folder.mkdir()
        (folder / "early.txt").touch()

    train(tmp_path, callbacks=[on(save=edit, step_end=write_early)], max_steps=2)
    assert names(tmp_path) == checkpoints(1, 2)
    assert train(tmp_path, tmp_path / "checkpoint-2", max_steps=3).state.global_step == 3


def test_a_callback_may_take_the_checkpoint_away(tmp_path):
    remove = on(save=lambda state, _: shutil.rmtree(tmp_path / f"checkpoint-{state.global_step}"))
    train(tmp_path, callbacks=[remove], max_steps=2)
    assert names(tmp_path) == []


def test_damaged_best_weights_are_not_loaded(tmp_path):
    def spoil(state, _):
        if state.global_step == 3:
            (tmp_path / "checkpoint-1/optimizer.pt").unlink()
            flip(tmp_path / "checkpoint-1/model.safetensors")

    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    trainer = make(
        tmp_path, max_steps=3, load_best_model_at_end=True, callbacks=[on(step_end=spoil)], **best
    )
    trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
    with pytest.raises(tk.ChecksumError, match=r"checkpoint-1/model\.safetensors"):
        trainer.train()


def test_a_save_on_a_signal_in_the_middle_of_a_step(tmp_path):
    def save(state, _):
        if state.global_step == 1:
            CheckpointManager(trainer).execute_jit_checkpoint()

    options = {"data": functools.partial(Samples, augments=False), "save_strategy": "no"}
    trainer = make(tmp_path, callbacks=[on(step_begin=save)], **options)
    trainer.train()
    assert names(tmp_path) == checkpoints(1)
    assert bits(train(tmp_path, True, **options)) == bits(trainer)


def test_a_subclass_finds_the_folder_after_its_own_save(tmp_path):
    class Adding(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            (tmp_path / f"checkpoint-{self.state.global_step}/extra").touch()

    trainer = train(tmp_path, cls=Adding, max_steps=1)
    trainer._save_checkpoint(trainer.model, None)
    assert names(tmp_path) == checkpoints(1)
    _integrity.check(tk._native.Location.local(str(tmp_path / "checkpoint-1")))


@pytest.mark.parametrize("shard_size", [None, "2KB"])
def test_verify_holds_the_weights_against_the_manifest(tmp_path, shard_size):
    def model():
        made = gpt2()
        if shard_size:
            save = made.save_pretrained
            made.save_pretrained = functools.partial(save, max_shard_size=shard_size)
        return made

    train(tmp_path, model=model, max_steps=1)
    folder = tmp_path / "checkpoint-1"
    weights = sorted(folder.glob("*.safetensors"))
    assert (len(weights) > 1) == bool(shard_size)
    for source in (folder, tmp_path):
        report = tk.verify(source)
        assert report.has_checksums and not report.unchecked_bytes

    damaged = bytearray(weights[-1].read_bytes())
    damaged[-1] ^= 1
    weights[-1].write_bytes(damaged)
    for source in (folder, tmp_path):
        with pytest.raises(tk.ChecksumError, match=weights[-1].name):
            tk.verify(source)


def test_verify_goes_through_a_manifest_once(tmp_path, monkeypatch):
    names = ["ema.safetensors", "model.safetensors"]
    for name in names:
        tk.save({"w": torch.ones(4)}, tmp_path / name)
    manifests.write(tk._native.Location.local(str(tmp_path)), names)
    monkeypatch.setattr(manifests, "check_file", check := mock.Mock(wraps=manifests.check_file))
    assert tk.verify(tmp_path).has_checksums
    assert check.call_count == len(names)


def test_a_class_behind_the_mixin_finds_the_folder_after_its_own_save(tmp_path):
    class Theirs(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            name = f"checkpoint-{self.state.global_step}"
            shutil.copytree(f"{self.args.output_dir}/{name}", tmp_path / "copies" / name)

    class Mixed(TrainerMixin, Theirs):
        pass

    stock = transformers.Trainer._save_checkpoint
    trainer = train(tmp_path / "run", cls=Mixed, max_steps=2)
    assert transformers.Trainer._save_checkpoint is stock
    resumed = train(tmp_path / "again", tmp_path / "copies/checkpoint-1", max_steps=2)
    assert bits(resumed) == bits(trainer)


@pytest.mark.parametrize("limit", [1, 2])
def test_the_best_model_is_kept_and_loaded_as_by_stock(tmp_path, limit):
    def run(cls):
        trainer = make(
            tmp_path / cls.__module__,
            cls=cls,
            max_steps=5,
            eval_strategy="steps",
            eval_steps=1,
            load_best_model_at_end=True,
            metric_for_best_model="score",
            save_total_limit=limit,
            dataloader_num_workers=1,
        )
        trainer.compute_metrics = lambda _: {"score": -abs(trainer.state.global_step - 2)}
        trainer.train()
        return trainer

    ours, stock = run(Trainer), run(transformers.Trainer)
    folder = tmp_path / Trainer.__module__
    assert bits(ours) == bits(stock)
    assert names(folder) == names(stock.args.output_dir)
    for name in names(folder):
        state = json.loads((folder / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(folder / "checkpoint-2")


def test_a_push_gets_the_finished_folder(tmp_path, monkeypatch):
    pushed = []
    monkeypatch.setattr(transformers.Trainer, "init_hf_repo", lambda *_, **__: None)
    monkeypatch.setattr(
        transformers.Trainer,
        "_push_from_checkpoint",
        lambda _, checkpoint_folder: pushed.append((checkpoint_folder, names(checkpoint_folder))),
    )
    train(tmp_path, max_steps=1, push_to_hub=True)
    assert pushed == [(str(tmp_path / "checkpoint-1"), names(tmp_path / "checkpoint-1"))]


def test_a_failed_save_is_raised_and_loses_nothing(tmp_path, monkeypatch):
    seal = _integrity.seal

    def fail(folder):
        if folder.name == "checkpoint-2":
            raise OSError("the disk is full")
        seal(folder)

    monkeypatch.setattr(_integrity, "seal", fail)
    with pytest.raises(OSError, match="full"):
        train(tmp_path, save_total_limit=1)
    assert names(tmp_path) == checkpoints(1)


def test_a_crash_in_training_still_finishes_the_save(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, callbacks=[on(step_end=lambda state, _: 1 / (state.global_step - 2))])
    assert names(tmp_path) == checkpoints(1)


def flip(file):
    data = bytearray(file.read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Runs of three steps, by the class that made them."""
    runs = {cls: tmp_path_factory.mktemp("run") for cls in (Trainer, transformers.Trainer)}
    for cls, folder in runs.items():
        train(folder, cls=cls, max_steps=3)
    return runs


@pytest.mark.parametrize(
    ("cls", "name", "damage"),
    [
        (Trainer, "model.safetensors", flip),
        (Trainer, "optimizer.pt", halve),
        (Trainer, "trainer_state.json", flip),
        (Trainer, "rng_state.pth", os.remove),
        (Trainer, "data_state_0.pt", flip),
        (Trainer, "tensorkeep.json", halve),
        (transformers.Trainer, "model.safetensors", halve),
        (transformers.Trainer, "model.safetensors", os.remove),
        (transformers.Trainer, "optimizer.pt", halve),
        (transformers.Trainer, "optimizer.pt", os.remove),
        (transformers.Trainer, "rng_state.pth", lambda file: file.write_bytes(b"")),
        (transformers.Trainer, "trainer_state.json", halve),
        (transformers.Trainer, "trainer_state.json", os.remove),
    ],
)
def test_a_resume_falls_back(tmp_path, finished, cls, name, damage):
    shutil.copytree(finished[cls], tmp_path, dirs_exist_ok=True)
    damage(tmp_path / "checkpoint-3" / name)
    with pytest.raises(tk.CorruptCheckpointError):
        train(tmp_path, tmp_path / "checkpoint-3", max_steps=3)
    began = []
    with pytest.warns(UserWarning, match="resuming from checkpoint-2: .*checkpoint-3"):
        callback = on(train_begin=lambda state, _: began.append(state.global_step))
        train(tmp_path, True, max_steps=3, callbacks=[callback])
    assert began == [2]
    assert names(tmp_path) == checkpoints(1, 2, 3)
    train(tmp_path, tmp_path / "checkpoint-3", max_steps=3)


def test_a_damaged_checkpoint_is_pruned_before_a_sound_one(tmp_path, finished):
    shutil.copytree(finished[Trainer], tmp_path, dirs_exist_ok=True)
    flip(tmp_path / "checkpoint-3/model.safetensors")
    with pytest.warns(UserWarning, match="resuming from"):
        train(
            tmp_path,
            True,
            max_steps=4,
            save_steps=4,
            save_total_limit=2,
            callbacks=[
                on(
                    step_end=lambda state, control: setattr(
                        control, "should_save", state.global_step == 4
                    )
                )
            ],
        )
    assert names(tmp_path) == checkpoints(2, 4)


def test_nothing_to_resume_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        train(tmp_path, True)
    (tmp_path / "checkpoint-1").mkdir()
    with pytest.raises(tk.CorruptCheckpointError, match="none of its 1 checkpoints"):
        train(tmp_path, True)


def test_what_is_not_handled_goes_to_the_stock_code_with_one_warning(tmp_path):
    trainer = make(tmp_path, max_steps=2)
    trainer.is_distributed_loading_by_transformers = True
    trainer._sync_replicated_trainable_parameters = lambda model: None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
        trainer.train(str(tmp_path / "checkpoint-1"))
    assert sum("tensorkeep does not handle" in str(it.message) for it in caught) == 1
    assert not OURS & set(names(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("is_missing", [True, False])
def test_another_release_fails_at_construction(tmp_path, monkeypatch, is_missing):
    monkeypatch.setattr(transformers.Trainer, "_run_epoch", None if is_missing else lambda x: x)
    with pytest.raises(RuntimeError, match=r"no Trainer\._run_epoch"):
        make(tmp_path)


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="must come first"):
        type("Wrong", (transformers.Trainer, TrainerMixin), {})
