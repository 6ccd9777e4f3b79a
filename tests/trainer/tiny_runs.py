"""Tiny Trainers, with dropout in the model and random augmentation in the data."""

import gc
import multiprocessing
import os
import random

import numpy as np
import torch
import transformers
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from tensorkeep.transformers import Trainer

VOCABULARY = 64


def sample(index, augments=True):
    tokens = (torch.arange(6) * (index + 1) + index) % VOCABULARY
    if augments:
        tokens[0] = random.randrange(VOCABULARY)
        tokens[1] = np.random.randint(VOCABULARY)
        tokens[2] = torch.randint(VOCABULARY, ())
    return {"input_ids": tokens, "labels": tokens.clone()}


class Samples(Dataset):
    def __init__(self, length=18, augments=True):
        self.length, self.augments, self.reads = length, augments, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return sample(range(self.length)[index], self.augments)


class Stream(IterableDataset):
    """It has a state, and rewinds itself at its end."""

    def __init__(self, length=18, augments=True):
        self.length, self.augments, self.taken, self.reads = length, augments, 0, 0

    def __iter__(self):
        worker = get_worker_info()
        own = range(worker.id, self.length, worker.num_workers) if worker else range(self.length)
        for index in own[self.taken :]:
            self.taken += 1
            self.reads += 1
            yield sample(index, self.augments)
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


class SizedStream(Stream):
    def __len__(self):
        return self.length


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=8,
        n_embd=8,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config)


def lora():
    import peft

    config = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config)


def make(folder, data=Samples, model=gpt2, cls=Trainer, callbacks=(), **options):
    """By default an epoch has 5 steps, of which the last is short, and the run has 8."""
    transformers.set_seed(0)
    defaults = {
        "max_steps": 8,
        "save_steps": 1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "use_cpu": True,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments = getattr(cls, "ARGUMENTS", transformers.TrainingArguments)
    return cls(
        model=model(),
        args=arguments(str(folder), **defaults | options),
        train_dataset=data(),
        eval_dataset=Samples(2),
        callbacks=list(callbacks),
    )


def train(folder, resume=None, **options):
    trainer = make(folder, **options)
    trainer.train(resume_from_checkpoint=str(resume) if isinstance(resume, os.PathLike) else resume)
    return trainer


def bits(trainer):
    model = getattr(trainer, "model", trainer)
    return {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}


def on(**handlers):
    """A callback whose methods are functions of the state and the control."""

    def method(handler):
        def call(self, args, state, control, **_):
            handler(state, control)

        return call

    methods = {f"on_{event}": method(handler) for event, handler in handlers.items()}
    return type("Callback", (transformers.TrainerCallback,), methods)()


def names(folder):
    return sorted(os.listdir(folder))


def start(function, *args):
    """A real process. It is forked from a server that has imported all this once."""
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_call, args=(function, args))
    context.set_forkserver_preload(
        ["tensorkeep.transformers", "transformers.models.gpt2.modeling_gpt2"]
    )
    process.start()
    return process


def _call(function, args):
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    gc.freeze()
    function(*args)


def exit_codes(*processes):
    try:
        for process in processes:
            process.join(200)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
