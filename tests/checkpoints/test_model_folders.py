"""Conversions into a folder, which transformers then loads."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from checking import saved
from click.testing import CliRunner

import tensorkeep as tk
from tensorkeep._cli.commands import tensorkeep

transformers = pytest.importorskip("transformers")
TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
COMPANIONS = ["config.json", "generation_config.json", *TOKENIZER]


def tiny_model(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=16, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    import tokenizers

    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder, max_shard_size=1000)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


def assert_loads(folder, expected, dtype):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", output_loading_info=True
    )
    assert not any(info.values()), info
    assert model.lm_head.weight is model.model.embed_tokens.weight
    cast = {name: tensor.to(dtype) for name, tensor in expected.items()}
    torch.testing.assert_close(model.state_dict(), cast, rtol=0, atol=0)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, "model.safetensors"),
        ({"max_shard_size": 600}, "model.safetensors.index.json"),
        ({"format": "torch"}, "pytorch_model.bin"),
    ],
)
def test_a_folder_converts_to_a_folder(source, tmp_path, options, weights):
    for name in ("optimizer.pt", "trainer_state.json", "tf_model.h5", ".gitattributes"):
        (source / name).write_text("{}")
    tk.convert(source, f"{tmp_path}/new/out/", dtype="bfloat16", **options)
    assert os.listdir(tmp_path / "new") == ["out"]
    out = tmp_path / "new" / "out"
    assert {name for name in os.listdir(out) if "-of-" not in name} == {weights, *COMPANIONS}
    assert_loads(out, tiny_model().state_dict(), torch.bfloat16)
    assert transformers.AutoTokenizer.from_pretrained(out)("b").input_ids == [1]


def test_a_tie_that_is_saved_under_both_names(source, tmp_path):
    for file in source.glob("model*"):
        file.unlink()
    torch.save(tiny_model().state_dict(), source / "pytorch_model.bin")
    tk.convert(source, f"{tmp_path}/out/")
    assert_loads(tmp_path / "out", tiny_model().state_dict(), torch.float32)
    assert (tmp_path / "out/config.json").read_bytes() == (source / "config.json").read_bytes()


def test_the_weights_of_a_training_checkpoint_go_beside_a_config(source):
    state = tiny_model(1).state_dict()
    checkpoint = {"state_dict": {f"net.{name}": state[name] for name in state}, "epoch": 3}
    tk.convert(saved(checkpoint), source, prefix="state_dict.net")
    assert set(os.listdir(source)) == {"model.safetensors", *COMPANIONS}
    assert_loads(source, state, torch.float32)


def test_a_folder_converts_in_place(source):
    for options in ({}, {"max_shard_size": 600}):
        tk.convert(source, source, dtype="float16", **options)
        assert_loads(source, tiny_model().state_dict(), torch.float16)


def test_folders_are_averaged_into_a_folder(source, tmp_path):
    tiny_model(1).save_pretrained(tmp_path / "other")
    tk.average([tmp_path / "other", source], f"{tmp_path}/soup/")
    a, b = tiny_model(0).state_dict(), tiny_model(1).state_dict()
    assert_loads(tmp_path / "soup", {name: (a[name] + b[name]) / 2 for name in a}, torch.float32)


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_leaves_the_target_as_it_was(source, tmp_path, exists):
    out = shutil.copytree(source, tmp_path / "out") if exists else tmp_path / "out"
    before = sorted(os.listdir(tmp_path)), exists and contents(out)
    weights = np.full(64, 1.5, "f4")
    damaged = saved({"w": weights}).replace(weights.tobytes(), bytes(256))
    (source / "model.safetensors").write_bytes(damaged)
    with pytest.raises(tk.ChecksumError):
        tk.convert(source, f"{out}/", dtype="float16")
    (source / "config.json").write_text("[")
    with pytest.raises(tk.CorruptCheckpointError, match=r"config\.json"):
        tk.convert(source, f"{out}/", dtype="float16")
    assert (sorted(os.listdir(tmp_path)), exists and contents(out)) == before


def test_weights_that_readers_would_pass_over_are_refused(source):
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        tk.convert(source, source, format="torch")


def test_the_dtype_of_each_part_follows_the_cast(source, tmp_path):
    def config(dtype):
        parts = {"text_config": {"dtype": dtype}, "quantization_config": {"dtype": "float16"}}
        return {"torch_dtype": dtype, "index": {"dtype": "int8"}, **parts}

    (source / "config.json").write_text(json.dumps(config("float32")))
    for cast, written in (("bfloat16", "bfloat16"), ("float8_e5m2", "float32")):
        tk.convert(source, f"{tmp_path}/out/", dtype=cast)
        assert json.loads((tmp_path / "out/config.json").read_text()) == config(written)


def test_an_adapter_keeps_its_name_and_templates_come_along(tmp_path):
    (templates := tmp_path / "lora/additional_chat_templates").mkdir(parents=True)
    (templates / "tools.jinja").write_text("{{ x }}")
    (tmp_path / "lora/adapter_config.json").write_text("{}")
    tk.save({"w": np.ones(1)}, tmp_path / "lora/adapter_model.bin")
    tk.convert(tmp_path / "lora", f"{tmp_path}/out/")
    found = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.*")}
    copied = {"adapter_config.json", "additional_chat_templates/tools.jinja"}
    assert found == {"adapter_model.safetensors", *copied}


def test_a_target_without_a_slash_is_still_a_file(source, tmp_path):
    tk.convert(source, tmp_path / "out")
    assert "model.norm.weight" in torch.load(tmp_path / "out")


def test_the_command_keeps_the_slash(source, tmp_path):
    arguments = ["convert", str(source), f"{tmp_path}/out/"]
    assert (
        "copy tokenizer.json\n" in CliRunner().invoke(tensorkeep, [*arguments, "--dry-run"]).stdout
    )
    assert os.listdir(tmp_path) == ["source"]
    assert CliRunner().invoke(tensorkeep, arguments).exit_code == 0
    assert set(os.listdir(tmp_path / "out")) == {"model.safetensors", *COMPANIONS}
