"""Every Python block of the README and the manual runs. The blocks of a page share names."""

import gzip
import json
import re
import subprocess
import sys

import pytest
import zstandard

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
HEAVY = r"\b(torch|jax|lightning|transformers|orbax|tensorflow|keras|distributed)\b"


def with_code():
    for page in PAGES[1:]:
        if code := "\n".join(BLOCK.findall(page.read_text())):
            needs = sorted(set(re.findall(HEAVY, code)))
            yield pytest.param(code, needs, id=page.name, marks=[pytest.mark.slow] * bool(needs))


@pytest.mark.parametrize(("code", "needs"), list(with_code()))
@pytest.mark.filterwarnings("ignore")
def test_the_code_of_a_page_runs(code, needs, tmp_path):
    for library in needs:
        pytest.importorskip(library)
    lines = "".join(json.dumps({"text": f"Document {i}. " * 9}) + "\n" for i in range(300)).encode()
    for name, compress in [
        ("web/{}.jsonl.gz", gzip.compress),
        ("code/{}.jsonl.zst", zstandard.compress),
    ]:
        (tmp_path / name).parent.mkdir()
        for i in range(4):
            (tmp_path / name.format(i)).write_bytes(compress(lines))
    (tmp_path / "page.py").write_text(code)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_first_example_runs_in_an_empty_folder_and_a_rerun_resumes(tmp_path):
    command = [sys.executable, "-c", BLOCK.findall(PAGES[0].read_text())[0]]
    for _ in range(2):
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert output == f"{{'tokens': {100 * 8 * 2048}}}\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
