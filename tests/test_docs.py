"""The README and the manual: their code runs, their links lead somewhere, and the API is all there.

The `python` blocks of a page run as one script. A `py` block needs an outside service, so it is
only compiled.
"""

import ast
import collections
import gzip
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
import zstandard

import iterstate as its

from .page_server import PageServer
from .support import ROOT
from .test_api import API

DOCS = ROOT / "docs"
PAGES = {
    "README.md": ROOT / "README.md",
    **{path.relative_to(DOCS).as_posix(): path for path in sorted(DOCS.rglob("*.md"))},
}
FENCE = re.compile(r"^( *)```(\w*).*\n((?:.*\n)*?)\1```$", re.MULTILINE)
# The server imports these for all pages. It leaves out Keras, whose backend a page may choose.
SHARED = {"accelerate", "datasets", "distributed", "jax", "lightning", "torch", "transformers"}
HEAVY = {*SHARED, "keras", "orbax", "tensorflow"}

# The warnings that each page says its code gives.
ANNOUNCED = {
    "guides/images-and-speech.md": ["skipped the element .*dog/7.png"],
    "guides/changing-a-run.md": ["filter, was added", "february.jsonl. is new", "mix, was added"],
    "reference/items.md": ["the setting lr was 0.1"],
    "reference/saver.md": ['"data" was read before loop'],
}


def blocks(page, language="python"):
    found = FENCE.findall(PAGES[page].read_text())
    return [textwrap.dedent(code) for _, name, code in found if name == language]


def libraries(code):
    """Find the heavy libraries that `code` imports, by itself or through an integration."""
    lines = re.findall(r"^ *(?:import|from) .*", code, re.MULTILINE)
    return sorted(HEAVY.intersection(re.findall(r"\w+", " ".join(lines))))


def shared_imports(code):
    """List the statements that load what `code` needs of the shared libraries."""
    statements = [f"import {name}" for name in libraries(code) if name in SHARED]
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and SHARED.intersection(node.module.split(".")):
            statements.append(ast.unparse(node))
    # transformers loads a class at its first use, and torch loads its compiler with an optimizer.
    names = re.findall(r"\btransformers\.([A-Z]\w+)", code)
    statements += [f"from transformers import {name}" for name in names]
    return statements + ["import torch._dynamo"] * ("torch.optim" in code)


@pytest.fixture(scope="module")
def servers():
    started = collections.defaultdict(PageServer)
    yield started
    for server in started.values():
        server.close()


@pytest.fixture
def run(servers, tmp_path, no_alarms):
    def run(code, stop_at=0, number=signal.SIGTERM):
        (tmp_path / "page.py").write_text(code)
        # Pages that import no framework have a server of their own, in which none is loaded.
        server, imports = servers[bool(libraries(code))], shared_imports(code)
        status, output, errors = server.run(tmp_path, imports, stop_at, number)
        assert status in ((-number, 128 + number) if stop_at else (0,)), errors[-3000:]
        return output

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page != "README.md" and blocks(page)])
@pytest.mark.filterwarnings("ignore")
def test_the_code_of_a_page_runs_and_resumes(page, run, tmp_path, no_alarms):
    code = "\n".join(blocks(page))
    for library in libraries(code):
        if not importlib.util.find_spec(library):  # Importing it here too would take seconds.
            pytest.skip(f"{library} is not installed")
    if page.startswith("reference/"):  # The other pages make their own data.
        write_corpus(tmp_path)
    download_tokenizers(code)
    no_alarms += ANNOUNCED.get(page, [])
    if ".loop(" in code:
        run(code, stop_at=2)
    run(code)


def download_tokenizers(code):
    """Put the tokenizers that `code` loads into the Hub's cache, since the page runs offline."""
    for name in re.findall(r'\bTokenizer\.from_pretrained\("(.*?)"\)', code):
        pytest.importorskip("tokenizers")
        load = f"import tokenizers; tokenizers.Tokenizer.from_pretrained({name!r})"
        online = os.environ | {"HF_HUB_OFFLINE": "0"}
        subprocess.run([sys.executable, "-c", load], env=online, check=True)


def write_corpus(folder):
    lines = "".join(json.dumps({"text": f"Document {i}. " * 9}) + "\n" for i in range(300)).encode()
    for name, compress in [
        ("web/{}.jsonl.gz", gzip.compress),
        ("code/{}.jsonl.zst", zstandard.compress),
    ]:
        (folder / name).parent.mkdir()
        for i in range(4):
            (folder / name.format(i)).write_bytes(compress(lines))


@pytest.mark.slow
def test_the_first_example_is_stopped_killed_finished_and_run_again(run, tmp_path):
    code = blocks("README.md")[0]
    run(code, stop_at=40)
    assert its.Saver(tmp_path / "checkpoints", {}).steps() == [40]
    run(code, stop_at=20, number=signal.SIGKILL)
    for _ in range(2):
        assert run(code) == f"{{'tokens': {100 * 8 * 2048}}}\n"


def test_a_page_that_fails_is_noticed(run):
    assert run("print('fine')") == "fine\n"
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run("1 / 0")


def test_the_blocks_that_are_not_run_compile():
    for page in PAGES:
        for code in blocks(page, "py"):
            compile(code, page, "exec")


def anchors(text):
    """List the anchors that GitHub gives to the headings of a page."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ +(.*?) *$", FENCE.sub("", text), re.MULTILINE):
        words = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading)
        anchor = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_links(path):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", path.read_text()))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)", prose):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            yield link


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    assert list(broken_links(PAGES[page])) == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "a.md").write_text("# `read_at`, and more\n## Two\n## Two\n```sh\n# Code\n```\n")
    good, bad = ["a.md#read_at-and-more", "a.md#two-1", "#here"], ["a.md#code", "c.md", "#two"]
    (tmp_path / "b.md").write_text("# Here\n" + " ".join(f"[`x`]({link})" for link in good + bad))
    assert list(broken_links(tmp_path / "b.md")) == bad


def test_each_public_name_is_on_one_api_page():
    text = "".join(path.read_text() for path in (DOCS / "reference/api").glob("*.md"))
    public = [f"{module}.{line.partition('(')[0]}" for module in API for line in API[module]]
    public += [f"iterstate.engine.{name}" for name in its.engine.__all__]
    assert sorted(re.findall(r"^::: (\S+)", text, re.MULTILINE)) == sorted(public)
    # GitHub shows only the tables, so those have to name each one as well.
    assert [name for name in public if f"`{name.rpartition('.')[2]}`" not in text] == []


def test_the_pages_that_a_new_user_reads_stay_short():
    pages = [page for page in PAGES if page.startswith(("README.md", "start/", "guides/"))]
    assert sum(len(PAGES[page].read_text().split()) for page in pages) < 14_450
