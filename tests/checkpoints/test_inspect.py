"""The tree that `inspect` and a notebook show."""

import html.parser
import pathlib
import re
import shlex

import numpy as np
import pytest
import torch
from checking import saved
from commanding import as_json, on_terminal, piped
from test_hidden_tensors import by_torch

import tensorkeep as tk


def layer(width=4):
    return {"attn.weight": torch.ones(width, 4), "attn.bias": torch.ones(width)}


def model(widths=(4,) * 12):
    layers = {f"h.{n}.{k}": v for n, width in enumerate(widths) for k, v in layer(width).items()}
    embedding = torch.ones(100, 4)
    return {"embed.weight": embedding, **dict(sorted(layers.items())), "head.weight": embedding}


@pytest.fixture
def file(tmp_path):
    def write(tree):
        torch.save(tree, tmp_path / "m.pt")
        return tmp_path / "m.pt"

    return write


def test_totals_are_those_of_torch(file):
    net = torch.nn.Sequential(
        torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 9)
    )
    net[2].weight = net[0].weight
    state = net.state_dict()
    found = as_json("inspect", file({"model": state, "ema": state, "step": 1}))
    total = sum(parameter.numel() for parameter in net.parameters())
    assert (found["parameters"], found["unique_nbytes"]) == (total, 4 * total)
    assert found["nbytes"] == 2 * sum(tensor.nbytes for tensor in state.values())
    assert found["subtrees"]["ema"] == {"tensors": 5, "parameters": total, "nbytes": 4 * total}
    assert found["subtrees"]["model.2"]["parameters"] == 45
    assert found["ties"]["model.2.weight"] == "model.0.weight"


def test_a_tie_is_the_same_elements_in_any_shape(file):
    w = torch.ones(6, 4)
    tree = {"w": w, "t": w.t(), "flat": w.flatten(), "top": w[:3], "low": w[3:], "copy": w.clone()}
    found = as_json("inspect", file(tree | {"e": torch.ones(0), "f": torch.ones(0)}))
    assert found["ties"] == {"t": "w", "flat": "w"} and found["parameters"] == 72


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_are_not_dense(file):
    quantized = torch.quantize_per_channel(
        torch.ones(3, 8), torch.ones(3), torch.zeros(3), 0, torch.qint8
    )
    tree = {"q": {"a": quantized, "b": quantized}, "m": [torch.ones(5, device="meta")]}
    found = as_json("inspect", file(tree | {"n": [np.ones(7, "f2")]}))["subtrees"]
    assert (found["q"]["parameters"], found["q.a"]["parameters"]) == (24, 24)
    assert found["m"] == {"tensors": 1, "parameters": 5, "nbytes": 0}
    assert found["n"] == {"tensors": 1, "parameters": 7, "nbytes": 14}


def test_a_block_quantized_gguf_file(tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_token_list([f"token{number}" for number in range(15_000)])
    writer.add_float32("odd", float("nan"))
    scheme = gguf.GGMLQuantizationType.Q8_0
    for number in range(3):
        blocks = gguf.quantize(np.ones((2, 64), "f4"), scheme)
        writer.add_tensor(f"blk.{number}.weight", blocks, raw_dtype=scheme)
    writer.add_tensor("norm.weight", np.ones(64, "f4"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    found = as_json("inspect", tmp_path / "m.gguf", "--stats")
    assert (found["parameters"], list(found["stats"])) == (448, ["norm.weight"])
    text = on_terminal("inspect", tmp_path / "m.gguf")
    assert re.search(r"blk.\{0..2\}.weight +Q8_0 +3 . \[2, 64\] +384 +408 B", text)
    assert len(text) < 1000 and len(piped("inspect", tmp_path / "m.gguf")) < 3000


def test_a_pipe_gets_every_tensor_under_its_whole_key(file):
    text = piped("inspect", file(model()))
    assert all(f"─ {name}: float32 {list(t.shape)}" in text for name, t in model().items())
    assert "26 tensors, 640 parameters, 2.6 kB\n" in text and "\x1b" not in text
    assert "─ h: (24 tensors, 240 parameters, 960 B)" in text


def test_depth_counts_the_parts_of_a_name(file):
    path = file({"model": model(), "step": 1})

    def keys(depth):
        return re.findall(r"─ (\S+): ", piped("inspect", path, "--depth", depth))

    assert (keys(0), keys(1)) == ([], ["model", "step"])
    assert keys(2) == ["model", "embed", "h", "head", "step"]
    assert list(as_json("inspect", path, "--depth", 1)["subtrees"]) == ["model"]


def test_select(file):
    path = file({"model": model(), "args": {"lr": 0.5}, "step": 1})
    found = as_json("inspect", path, "--select", "model.h.1", "--select", "*.2.*.bias", "--stats")
    chosen = ["model.h.1.attn.bias", "model.h.1.attn.weight", "model.h.2.attn.bias"]
    assert list(found["tensors"]) == list(found["stats"]) == chosen and found["parameters"] == 24
    text = piped("inspect", path, "--select", "args")
    assert "lr: 0.5" in text and "step" not in text
    with pytest.raises(tk.MismatchError, match="'modle'"):
        piped("inspect", path, "--select", "model", "--select", "modle")


def test_a_terminal_folds_the_layers_that_are_alike(file):
    path = file(model([4] * 5 + [8] + [4] * 6))
    text = on_terminal("inspect", path)
    assert re.findall(r"─ (\S+)\.attn ", text) == ["{0..4,6..11}", "5"]
    assert re.search(r"weight +float32 +11 . \[4, 4\] +176 +704 B", text)
    assert "tied to embed.weight" in text
    unfolded = on_terminal("inspect", path, "--all")
    assert re.findall(r"─ (\S+)\.attn ", unfolded) == list(map(str, range(12)))


def test_no_nan_is_folded_or_cut_away(file):
    tree = model()
    tree["h.7.attn.bias"][:2] = torch.tensor([np.nan, np.inf])
    text = on_terminal("inspect", file(tree), "--stats", columns=70)
    assert re.search(r"NaNs +infs\n(?s:.*)bias .*\]( +1){3} +0 +1 +1\n", text)
    assert text.endswith("1 tensor: h.7.attn.bias\n")
    assert max(map(len, text.splitlines()[1:])) <= 70
    assert re.search(r"h: .* 1 NaN", piped("inspect", file(tree), "--stats", "--depth", 1))


def test_a_subtree_that_is_cut_off_has_the_figures_of_all_its_values(file):
    text = piped("inspect", file([torch.zeros(3), torch.full([1], 8.0)]), "--stats", "--depth", 0)
    assert "min 0  max 8  mean 2  std 3.46" in text


def test_long_values_do_not_flood_a_terminal(tmp_path):
    tokens = [f"token{number}" for number in range(150_000)]
    tree = {"list": tokens, "ids": {tokens[n]: n for n in range(9999)}, "text": "x" * 10**6}
    tree["log"] = [{"step": step} for step in range(999)]
    tk.save(tree, tmp_path / "m.pt", metadata={"template": "line\n" * 9999})
    text = on_terminal("inspect", tmp_path / "m.pt")
    assert "150,000 items" in text and "9,949 more values" in text and len(text) < 4000


def test_names_stay_text_on_a_terminal(file):
    name = "\x1b[2J\x9b\u202e"
    path = file({name: torch.tensor([np.nan]), f"{name}.a": name})
    tk.save({name: torch.ones(1), "b": 1}, other := path.with_name("other.pt"))
    for command in (["inspect", "--stats"], ["verify", "--finite"], ["diff", other]):
        shown = on_terminal(*command, path, colours=True, env={"NO_COLOR": "1"})
        assert "[2J" in shown and not set(shown) & set("\x1b\x9b\u202e")
    assert "\x1b[1m" in on_terminal("inspect", path, colours=True)


def test_cycles_depth_and_sharing(file):
    cycle, deep = [torch.ones(2)], torch.ones(3)
    cycle.append(cycle)
    for _ in range(200):
        deep = [deep]
    path = file({"cycle": cycle, "deep": deep, ".".join("a" * 400): torch.ones(4), "..": 1})
    assert as_json("inspect", path)["parameters"] == 9
    assert "(as above)" in piped("inspect", path) and tk.open(path)._repr_html_()


@pytest.mark.parametrize("tree", [{}, 7, None, torch.ones(3), [1, 2]], ids=repr)
def test_a_checkpoint_of_one_value(tree, file):
    expected = "[3]" if torch.is_tensor(tree) else repr(tree)
    assert expected in piped("inspect", file(tree), "--stats")
    assert expected in tk.open(file(tree))._repr_html_()


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_a_notebook_shows_the_tree_with_names_escaped(tmp_path):
    name = '<img src=x onerror="alert(1)">&amp;'
    tied = torch.ones(2)
    torch.save({"model": model(), name: tied, "t": tied, "v": "<script>"}, tmp_path / "<i>.pt")
    with tk.open(tmp_path / "<i>.pt", framework="torch") as checkpoint:
        page = Page(checkpoint._repr_html_())
    assert set(page.tags) == {"div", "b", "span", "details", "summary"}
    assert page.text.count(name) == 2 and "'<script>'" in page.text and "<i>.pt" in page.text
    assert "h.{0..11}.attn" in page.text and "642 parameters" in page.text
    assert checkpoint._repr_html_() is None


def test_a_notebook_gets_a_page_of_bounded_size():
    checkpoint = tk.open(saved({f"w{number}x": np.ones(1) for number in range(5000)}))
    assert "3,000 more rows" in checkpoint._repr_html_()


def test_a_trusted_object_hides_no_tensor_from_a_notebook():
    checkpoint = tk.open(by_torch(torch.nn.Linear(3, 2)), trusted="all", framework="torch")
    assert "8 parameters" in checkpoint._repr_html_()


@pytest.mark.parametrize("command", ["inspect", "verify", "diff"])
def test_the_examples_in_the_help_are_valid(command):
    from tensorkeep._cli.commands import tensorkeep

    examples = re.findall(
        f"tensorkeep {command} (.*)", piped(command, "--help").split("Examples")[1]
    )
    assert len(examples) >= 3
    for example in examples:
        tensorkeep.commands[command].make_context(command, shlex.split(example))


def test_the_guide_shows_what_a_terminal_does(tmp_path, monkeypatch):
    guide = (pathlib.Path(__file__).parents[2] / "docs/guides/inspecting.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], {})
    screens = re.findall(r"```console\n\$ tensorkeep (.*?)\n(.*?)```", guide, re.DOTALL)
    assert len(screens) >= 4
    for command, screen in screens:
        assert on_terminal(*shlex.split(command)) == screen
