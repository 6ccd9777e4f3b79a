"""What DeepSpeed wrote in `zero/make.py`, against its own consolidation of it."""

import functools
import pathlib
import shutil
import tarfile

import pytest
import torch
from awkward import flip_bit
from checking import assert_same, run_python, shares_memory

import tensorkeep as tk

CASES = ["stage1-fp16", "stage2-bf16", "stage2-fp32", "stage3-bf16", "stage3-fp16", "stage3-fp32"]
EACH_LAYOUT = pytest.mark.parametrize("case", ["stage2-bf16", "stage3-bf16"])
MODEL = "mp_rank_00_model_states.pt"
load = functools.partial(tk.load, framework="torch")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    with tarfile.open(pathlib.Path(__file__).parent / "zero/checkpoints.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture
def expected(made, case):
    return torch.load(made / f"{case}.pt")


@pytest.fixture
def tag(made, case, tmp_path):
    return shutil.copytree(made / case / "global_step2", tmp_path / "tag")


def optimizer_file(folder, rank):
    (path,) = folder.glob(f"*rank_{rank}_mp_rank_00_optim_states.pt")
    return path


def edit(path, change):
    state = load(path)
    change(state)
    tk.save(state, path, durable=False)


@pytest.mark.parametrize("case", [*CASES, "lightning.ckpt"])
def test_it_opens_as_deepspeed_consolidates_it(made, case, expected):
    assert_same(load(made / case), expected)
    with tk.open(
        made / case / (made / case / "latest").read_text(), framework="torch"
    ) as checkpoint:
        assert checkpoint.format == "zero"
        assert_same({name: lazy.load() for name, lazy in checkpoint.tensors.items()}, expected)


@EACH_LAYOUT
def test_only_ties_share_memory(tag):
    state = load(tag)
    assert shares_memory(state["0.weight"], state["6.weight"])
    assert state["2.weight"].untyped_storage().nbytes() == 100


@EACH_LAYOUT
def test_slices(tag, expected):
    with tk.open(tag, framework="torch") as checkpoint:
        for name in ("0.weight", "1.weight", "seen"):
            for index in (slice(1, None), (slice(None, None, 2), 1), -1):
                assert torch.equal(checkpoint.tensors[name][index].load(), expected[name][index])


@EACH_LAYOUT
def test_every_verb_works_without_torch(made, case, tag, tmp_path):
    code = """
    tag, expected, out = sys.argv[1:]
    for options in ({"format": "torch"}, {"format": "safetensors"}, {"format": "dcp"}):
        tk.convert(tag, target := out + options["format"], durable=False, **options)
        assert not tk.diff(target, expected)
    assert not tk.diff(tag, expected) and tk.verify(tag).has_checksums
    """
    run_python(code, tag, made / f"{case}.pt", tmp_path / "out-")


@EACH_LAYOUT
def test_verify_counts_every_byte_of_the_files_once(tag, expected):
    files = [tk.verify(path).checksummed_bytes for path in tag.iterdir()]
    assert tk.verify(tag) == ("zero", len(expected), sum(files), 0)


@EACH_LAYOUT
@pytest.mark.parametrize("rank", range(3))
def test_damage_to_a_partition_is_found(made, case, tag, expected, rank, tmp_path):
    """The last rank's partitions end in padding, which no tensor reads."""
    state = load(path := optimizer_file(tag, rank))["optimizer_state_dict"]
    partitions = state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"]
    flip_bit(path, partitions[-1])
    for read in (
        lambda: load(tag),
        lambda: tk.load_into(expected, tag),
        lambda: tk.convert(tag, tmp_path / "out.safetensors"),
        lambda: tk.convert(tag, tmp_path / "out.safetensors", max_shard_size=20),
        lambda: tk.diff(tag, made / f"{case}.pt"),
    ):
        with pytest.raises(tk.ChecksumError, match=path.name):
            read()
    with pytest.raises(tk.ChecksumError) as caught:
        tk.verify(tag)
    assert caught.value.damaged and "0.weight" not in caught.value.damaged
    assert rank == 2 or len(caught.value.damaged) > 1


@pytest.mark.parametrize("case", ["stage2-bf16"])
def test_only_verify_minds_damage_to_the_moments(tag, expected):
    state = load(path := optimizer_file(tag, 1))["optimizer_state_dict"]
    flip_bit(path, state["base_optimizer_state"]["state"][0]["exp_avg"])
    assert_same(load(tag), expected)
    with pytest.raises(tk.ChecksumError, match=path.name):
        tk.verify(tag)


@EACH_LAYOUT
def test_each_missing_file_is_named(tag):
    for path in list(tag.iterdir()):
        hidden = path.rename(tag / ".hidden")
        for read in (load, tk.verify):
            with pytest.raises(tk.CorruptCheckpointError, match=f"{path.name}.* is missing"):
                read(tag)
        hidden.rename(path)


@EACH_LAYOUT
def test_files_of_another_step_are_refused(made, case, tag):
    for path in tag.glob("*pp_rank_*"):
        kept = path.read_bytes()
        shutil.copy(made / case / "global_step1" / path.name, path)
        with pytest.raises(tk.CorruptCheckpointError, match=r"different saves.*step"):
            tk.open(tag)
        path.write_bytes(kept)


@EACH_LAYOUT
@pytest.mark.parametrize(("rank", "cause"), [(1, "saved by rank 0"), (3, "too many")])
def test_a_file_under_another_ranks_name_is_refused(tag, rank, cause):
    first = optimizer_file(tag, 0)
    shutil.copy(first, tag / first.name.replace("rank_0_", f"rank_{rank}_"))
    with pytest.raises(tk.CorruptCheckpointError, match=cause):
        tk.open(tag)


@EACH_LAYOUT
def test_the_model_file_of_another_model_is_refused(tag):
    for path in tag.glob(f"*{MODEL}"):
        edit(path, lambda state: state["param_shapes"][0].update(more=torch.Size([30])))
    with pytest.raises(tk.CorruptCheckpointError, match=r"calls for .* different saves"):
        tk.open(tag)


@pytest.mark.parametrize("case", ["stage2-bf16"])
def test_padding_between_parameters_is_skipped(tag, expected):
    """The first matrix loses its last row, whose five values become padding."""
    edit(tag / MODEL, lambda state: state["param_shapes"][0].update({"0.weight": (10, 5)}))
    for rank in range(3):
        state = load(path := optimizer_file(tag, rank))
        state["optimizer_state_dict"]["param_alignment_paddings"][0][0] += 5
        tk.save(state, path, durable=False)
    shorter = expected["0.weight"][:10]
    assert_same(load(tag), expected | {"0.weight": shorter, "6.weight": shorter})


@pytest.mark.parametrize("case", ["stage2-bf16"])
@pytest.mark.parametrize(
    ("sign", "layout"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_00-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "experts"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "experts"),
        ({"checkpoint_parallel_dimensions": {"pp_degree": 2}}, "pipeline parallelism"),
        ({"checkpoint_parallel_dimensions": None, "mp_world_size": 2}, "tensor parallelism"),
        ({"ds_autoep_layers": [{}]}, "experts"),
        ({"param_shapes": None}, "without ZeRO"),
    ],
)
def test_other_layouts_are_refused_by_name_and_still_verify(tag, sign, layout):
    if isinstance(sign, str):
        shutil.copy(tag / MODEL, tag / sign)
    else:
        edit(tag / MODEL, lambda state: state.update(sign))
    with pytest.raises(tk.UnsupportedFormatError, match=layout):
        tk.open(tag)
    assert sorted(tk.verify(tag).checked) == sorted(path.name for path in tag.iterdir())


@pytest.mark.parametrize("case", ["stage2-bf16"])
def test_a_folder_with_a_checkpoint_of_its_own_opens_as_that(tag, tmp_path, expected):
    (tmp_path / "latest").write_text("tag\n")
    for name in ("scheduler.pt", "training_args.bin"):
        torch.save({}, tmp_path / name)
    assert_same(load(tmp_path), expected)
    assert list(tk.verify(tmp_path).checked) == [".", "scheduler.pt", "training_args.bin"]
    tk.save({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    assert list(load(tmp_path)) == ["w"]
    assert load(tag / MODEL)["global_steps"] == 2


@pytest.mark.parametrize("case", ["stage2-bf16"])
@pytest.mark.parametrize("text", ["../tag", "{tag}", "", "global_step9", "latest"])
def test_latest_must_name_a_folder_inside(tag, tmp_path, text):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/latest").write_text(text.format(tag=tag))
    cause = "global_step9.*missing" if text == "global_step9" else "holds no checkpoint"
    with pytest.raises(tk.UnsupportedFormatError, match=cause):
        tk.open(tmp_path / "run")


@pytest.mark.parametrize("case", ["stage2-bf16"])
def test_a_small_file_cannot_stand_for_a_huge_model(tag):
    names = [str(index) for index in range(300)]
    module = dict.fromkeys(names, torch.zeros(1 << 20))
    edit(tag / MODEL, lambda state: state.update(module=module, buffer_names=names))
    with pytest.raises(tk.LimitExceededError, match="would join into"):
        tk.open(tag)
