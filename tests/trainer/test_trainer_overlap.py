"""A Trainer with `snapshot="overlap"`."""

import functools
import threading

import pytest
import torch
import transformers
from tiny_runs import VOCABULARY, bits, make, on

import tensorkeep as tk
from tensorkeep._training.copier import Copier
from tensorkeep.transformers import Trainer


def wide_gpt2():
    sizes = {"vocab_size": VOCABULARY, "n_positions": 8, "n_embd": 128, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


@pytest.mark.parametrize("decays", [False, True])
def test_checkpoints_and_training_have_the_same_bits(tmp_path, monkeypatch, decays):
    """A callback that `decays` writes to a weight and to its moment before the copy."""
    may_copy, finish = threading.Semaphore(0), Copier.finish

    def run(snapshot):
        cls = functools.partial(Trainer, snapshot=snapshot)
        trainer = make(tmp_path / snapshot, model=wide_gpt2, cls=cls, max_steps=3, save_steps=2)
        weight, held = trainer.model.transformer.h[0].mlp.c_fc.weight, []

        def decay(*_):
            for tensor in (weight, *trainer.optimizer.state.get(weight, {}).values()):
                held.append(tensor.ndim and torch._C._is_cow_tensor(tensor))
                tensor.data.mul_(0.5 if tensor.ndim else 1)

        def note(*_):
            held.append(torch._C._is_cow_tensor(weight))

        if decays:
            trainer.add_callback(on(step_begin=decay))
        else:
            trainer.model.register_forward_hook(note)
        trainer.add_callback(on(step_end=lambda it, _: it.global_step < 3 or may_copy.release(2)))
        trainer.train()
        return trainer, held

    copied, held = run("copy")
    assert not any(held)
    may_copy = threading.Semaphore(0)
    monkeypatch.setattr(
        Copier, "finish", lambda self: may_copy.acquire(timeout=60) and finish(self)
    )
    overlapped, held = run("overlap")
    assert sum(held) == (3 if decays else 2)
    assert bits(overlapped) == bits(copied)
    for name in ("model.safetensors", "optimizer.pt"):
        for step in (2, 3):
            ours, theirs = (
                tmp_path / it / f"checkpoint-{step}" / name for it in ("overlap", "copy")
            )
            assert ours.read_bytes() == theirs.read_bytes()
            tk.verify(ours)


def test_an_unknown_snapshot_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'copy' or 'overlap', not 'none'"):
        make(tmp_path, cls=functools.partial(Trainer, snapshot="none"))
