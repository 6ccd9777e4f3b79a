"""A resumed Trainer ends with the bits of an unbroken one."""

import functools
import random

import pytest
import torch
import transformers
from tiny_runs import Samples, SizedStream, Stream, bits, lora, make, names, on, sample, train

from tensorkeep.transformers import TrainerMixin


class Seq2Seq(TrainerMixin, transformers.Seq2SeqTrainer):
    ARGUMENTS = transformers.Seq2SeqTrainingArguments


class StatelessStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(sample, random.sample(range(18), 18))


def draw(*_):
    torch.rand(1)


def save_few(state, control):
    control.should_save = state.global_step in (2, 5, 6)


def stop_epoch_at_two(state, control):
    control.should_epoch_stop = state.global_step == 2


WORKERS = {"dataloader_num_workers": 2}
PLAIN = functools.partial(Samples, augments=False)
RUNS = {
    "no workers": {},
    "workers": WORKERS,
    "persistent workers": {**WORKERS, "dataloader_persistent_workers": True},
    "stream": {"data": Stream},
    "stream with workers": {"data": Stream, **WORKERS},
    "sized stream": {"data": SizedStream},
    "stream without state": {"data": StatelessStream},
    "grouped by length": {"train_sampling_strategy": "group_by_length"},
    "unseeded sampler": {"accelerator_config": {"use_seedable_sampler": False}},
    "evaluation after each epoch": {"eval_strategy": "epoch"},
    "callbacks that draw": {"callbacks": [on(save=draw, epoch_begin=draw, epoch_end=draw)]},
    "an epoch cut short": {"callbacks": [on(step_end=stop_epoch_at_two)]},
    "peft": {"model": lora},
    "mixin": {"cls": Seq2Seq},
}


@pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
def test_from_the_middle_and_the_end_of_an_epoch(tmp_path, options):
    options = options | {"callbacks": [*options.get("callbacks", ()), on(step_end=save_few)]}
    whole = train(tmp_path / "whole", **options)
    for step in (2, 5):
        resumed = train(tmp_path / f"{step}", tmp_path / f"whole/checkpoint-{step}", **options)
        assert bits(resumed) == bits(whole), step
        assert resumed.state.epoch == whole.state.epoch
    again = train(tmp_path / "again", tmp_path / "2/checkpoint-6", **options)
    assert bits(again) == bits(whole)


@pytest.mark.parametrize("run", ["persistent workers", "stream", "callbacks that draw"])
def test_from_a_save_after_an_epoch(tmp_path, run):
    options = RUNS[run] | {"save_strategy": "epoch", "eval_strategy": "epoch"}
    whole = train(tmp_path / "whole", **options)
    assert bits(train(tmp_path / "b", tmp_path / "whole/checkpoint-5", **options)) == bits(whole)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_stopped_run_goes_on(tmp_path, strategy):
    def stop(state, control):
        control.should_training_stop = state.global_step == 3

    train(tmp_path / "a", callbacks=[on(step_end=stop)], save_strategy=strategy)
    assert bits(train(tmp_path / "a", True)) == bits(train(tmp_path / "whole"))


def test_a_finished_run_trains_no_further(tmp_path):
    whole = train(tmp_path, save_steps=8)
    assert bits(train(tmp_path, True)) == bits(whole)
    assert names(tmp_path) == ["checkpoint-8"]


@pytest.mark.parametrize("data", [Samples, Stream])
def test_no_sample_is_read_twice(tmp_path, data):
    options = {"data": functools.partial(data, 100), "save_steps": 7}
    train(tmp_path, **options)
    assert train(tmp_path, tmp_path / "checkpoint-7", **options).train_dataset.reads == 4


def test_the_stock_trainer_is_not_exact(tmp_path):
    options = {"cls": transformers.Trainer, **WORKERS}
    whole = train(tmp_path / "a", **options)
    assert bits(train(tmp_path / "b", tmp_path / "a/checkpoint-2", **options)) != bits(whole)


@pytest.mark.parametrize(
    "options", [{"data": PLAIN}, {"data": PLAIN, "model": lora}], ids=["full", "peft"]
)
def test_each_trainer_resumes_the_other(tmp_path, options):
    stock = functools.partial(train, cls=transformers.Trainer, **options)
    expected = bits(stock(tmp_path / "stock"))
    assert bits(train(tmp_path / "ours", **options)) == expected
    assert bits(stock(tmp_path / "a", tmp_path / "ours/checkpoint-2")) == expected
    assert bits(train(tmp_path / "b", tmp_path / "stock/checkpoint-2", **options)) == expected
    assert bits(train(tmp_path / "c", tmp_path / "b/checkpoint-3", **options)) == expected


@pytest.mark.parametrize("options", [WORKERS, {"data": Stream, **WORKERS}], ids=["map", "stream"])
def test_an_unbroken_run_equals_the_stock_one(tmp_path, options):
    stock = train(tmp_path, cls=transformers.Trainer, save_strategy="no", **options)
    assert bits(train(tmp_path, **options)) == bits(stock)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"per_device_train_batch_size": 3}, "batch size changed"), (WORKERS, "num_workers")],
)
def test_other_settings_resume_as_stock_does_with_a_warning(tmp_path, change, cause):
    train(tmp_path / "a", data=PLAIN)
    resume = functools.partial(train, tmp_path / "b", tmp_path / "a/checkpoint-2", data=PLAIN)
    with pytest.warns(UserWarning, match=cause):
        ours = resume(**change)
    assert bits(ours) == bits(resume(cls=transformers.Trainer, **change))


def test_a_loader_of_the_users(tmp_path):
    def run(folder, loader_class, resume=None):
        trainer = make(tmp_path / folder)
        loader = loader_class(trainer.train_dataset, batch_size=2, shuffle=True)
        trainer.get_train_dataloader = lambda: loader
        trainer.train(resume and str(tmp_path / resume))
        return bits(trainer)

    plain = torch.utils.data.DataLoader
    assert run("a", plain) == run("b", plain, "a/checkpoint-6")
    with pytest.warns(UserWarning, match="cannot save the position of a Odd"):
        run("c", type("Odd", (plain,), {}))


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_stream_of_datasets(tmp_path, shuffles):
    datasets = pytest.importorskip("datasets")

    def data():
        rows = [{k: v.tolist() for k, v in sample(i, False).items()} for i in range(18)]
        stream = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=2)
        return stream.shuffle(seed=1, buffer_size=4) if shuffles else stream

    whole = train(tmp_path / "a", data=data, max_steps=12)
    for step in (2, 5, 7):
        resumed = train(tmp_path / "b", tmp_path / f"a/checkpoint-{step}", data=data, max_steps=12)
        assert bits(resumed) == bits(whole), step


def test_a_model_whose_weights_are_stored_under_other_names(tmp_path):
    def mixtral():
        config = transformers.MixtralConfig(
            vocab_size=64,
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=2,
            num_local_experts=2,
        )
        return transformers.MixtralForCausalLM(config)

    options = {"model": mixtral, "max_steps": 3}
    whole = train(tmp_path / "a", **options)
    assert bits(train(tmp_path / "b", tmp_path / "a/checkpoint-2", **options)) == bits(whole)
