"""The manual's examples run, and its links lead somewhere."""

import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# tests/remote/test_bucket_guide.py runs this one, with a server.
NEEDS_A_BUCKET = ROOT / "docs/guides/buckets.md"
# A block that is no whole program, such as one that needs a GPU, is fenced as `py`.
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", [p for p in WITH_EXAMPLES if p != NEEDS_A_BUCKET], ids=name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(EXAMPLE.findall(page.read_text())))
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    # The pages under docs/api get their text from `make docs`.
    written = [page for page in PAGES[1:] if page.parent.name != "api"]
    assert [name(page) for page in written if name(page) not in readme] == []


def test_the_command_lines_run(tmp_path):
    import numpy as np

    import tensorkeep as tk

    weights = {"w": np.ones(4, "f4")}
    for file in ("model.safetensors", "before.pt", "after.safetensors"):
        tk.save(weights, tmp_path / file)
    tk.save({"state_dict": weights, "epoch": 1}, tmp_path / "last.ckpt")
    tk.save(weights, tmp_path / "dcp_folder", format="dcp")
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/command-line.md").read_text(), re.DOTALL)[
        1
    ]
    command = f'set -e; tensorkeep() {{ "{sys.executable}" -m tensorkeep "$@"; }}\n{script}'
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
