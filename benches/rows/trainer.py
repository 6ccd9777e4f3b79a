"""The Hugging Face Trainer: how long a save holds it up, and how long a resume takes."""

import functools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorkeep as tk
from harness import Peer, Race, Timed, row, scratch_directory

from .checkpoints import same_tensors


def arguments(folder: Path, **options: Any) -> Any:
    import transformers

    quiet = {"disable_tqdm": True, "report_to": [], "logging_strategy": "no"}
    return transformers.TrainingArguments(
        str(folder), use_cpu=True, dataloader_pin_memory=False, **quiet, **options
    )


def silenced(trainer: Any) -> Any:
    from transformers import PrinterCallback

    trainer.remove_callback(PrinterCallback)
    return trainer


def stall_of_second_save(base: type, folder: Path, **options: Any) -> Timed:
    """Trains distilgpt2's architecture for three steps, and saves after the first two.

    The time is that of the second save's call, and of any wait that it adds to the next optimizer
    step. The first save is on the disk by then, as it is when saves are minutes apart.
    """
    import torch
    import transformers

    marks: list[float] = []

    def mark(*_: Any) -> None:
        marks.append(time.perf_counter())

    class Timing(base):
        def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
            step = self.state.global_step
            self.control.should_save = step < 3
            if step != 2:
                return super()._maybe_log_save_evaluate(*args, **kwargs)
            while not (folder / "checkpoint-1").exists():
                time.sleep(0.01)
            os.sync()
            optimizer = self.optimizer.optimizer
            mark()
            super()._maybe_log_save_evaluate(*args, **kwargs)
            mark()
            optimizer.register_step_pre_hook(mark)
            stock_step = optimizer.step

            # Unlike a hook, this runs ahead of the hooks that all optimizers share.
            @functools.wraps(stock_step)
            def marked_step(*args: Any, **kwargs: Any) -> Any:
                mark()
                return stock_step(*args, **kwargs)

            optimizer.step = marked_step

    shutil.rmtree(folder, ignore_errors=True)
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    tokens = torch.randint(50257, (6, 128))
    trainer = Timing(
        model=model,
        args=arguments(folder, max_steps=3, per_device_train_batch_size=2, save_strategy="no"),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        **options,
    )
    silenced(trainer).train()
    called, returned, waiting, waited = marks
    return Timed(returned - called + waited - waiting, folder / "checkpoint-2")


def same_checkpoints(ours: Path, theirs: Path) -> bool:
    def moments(folder: Path) -> dict[str, Any]:
        state = tk.load(folder / "optimizer.pt")["state"]
        return {f"{i}.{name}": value for i, own in state.items() for name, value in own.items()}

    weights = (tk.load(folder / "model.safetensors") for folder in (ours, theirs))
    return same_tensors(*weights) and same_tensors(moments(ours), moments(theirs))


@row("trainer-stall")
def trainer_stall() -> Iterator[Race]:
    import transformers

    from tensorkeep.transformers import Trainer

    with scratch_directory() as folder:
        stock = functools.partial(stall_of_second_save, transformers.Trainer, folder / "stock")
        yield Race(
            "stall of a Trainer's save, distilgpt2 with AdamW",
            ours=functools.partial(stall_of_second_save, Trainer, folder / "ours"),
            peers=[Peer("stock Trainer", stock, must=5, goal=50)],
            same=same_checkpoints,
        )
        yield Race(
            "stall of a Trainer's save with overlap, distilgpt2 with AdamW",
            ours=lambda: stall_of_second_save(Trainer, folder / "ours", snapshot="overlap"),
            peers=[Peer("stock Trainer", stock, must=5, goal=50)],
            same=same_checkpoints,
        )


@row("trainer-resume")
def trainer_resume() -> Iterator[Race]:
    """Times all of a `train` that resumes and makes one step, of 20 batches."""
    import torch

    from tensorkeep.transformers import Trainer

    accumulation = 20

    class Stream(torch.utils.data.IterableDataset):
        taken = 0

        def __iter__(self) -> Iterator[dict[str, Any]]:
            while True:
                self.taken += 1
                yield {"x": torch.full([4], self.taken % 7.0)}

        def state_dict(self) -> dict[str, int]:
            return {"taken": self.taken}

        def load_state_dict(self, state: dict[str, int]) -> None:
            self.taken = state["taken"]

    class Model(torch.nn.Linear):
        def forward(self, x: Any) -> dict[str, Any]:
            return {"loss": super().forward(x).square().mean()}

    def trainer(folder: Path, steps: int, **options: Any) -> Any:
        batches = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation}
        args = arguments(folder, max_steps=steps, **batches, **options)
        return silenced(Trainer(model=Model(4, 1), args=args, train_dataset=Stream()))

    def resume(folder: Path, batch: int) -> Timed:
        resumed = trainer(folder, batch // accumulation + 1, save_strategy="no")
        start = time.perf_counter()
        resumed.train(resume_from_checkpoint=True)
        return Timed(time.perf_counter() - start, resumed.train_dataset.taken - batch)

    with scratch_directory() as folder:
        for batch in (20, 20_000):
            steps = batch // accumulation
            trainer(folder / str(batch), steps, save_steps=steps).train()
        yield Race(
            "a Trainer's resume at batch 20,000 of a stream with state",
            ours=lambda: resume(folder / "20000", 20_000),
            peers=[Peer("our resume at batch 20", lambda: resume(folder / "20", 20), must=0.8)],
            same=lambda ours, theirs: ours == theirs == accumulation,
        )
