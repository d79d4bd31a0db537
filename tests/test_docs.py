"""Every Python block of the README and the manual runs. The blocks of a page share names."""

import gzip
import json
import re
import signal
import subprocess
import sys

import pytest
import zstandard

import iterstate as its

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
HEAVY = r"\b(torch|jax|lightning|transformers|orbax|tensorflow|keras|distributed)\b"

# The warnings that each page says its code gives.
ANNOUNCED = {
    "changing.md": ["pack, was saved with length=64", "filter, was added"],
    "items.md": ["the setting lr was 0.1"],
    "saver.md": ['"data" was read before loop'],
}

# Runs page.py, and sends it a signal at the given step, counted over all of its loops.
RUNNER = """
import itertools, os, runpy, sys
import iterstate as its
at, number = map(int, sys.argv[1:])
loop, count = its.Saver.loop, itertools.count(1)

def signalled(steps):
    for step in steps:
        if next(count) == at:
            os.kill(os.getpid(), number)
        yield step

its.Saver.loop = lambda *args, **options: signalled(loop(*args, **options))
runpy.run_path("page.py", run_name="__main__")
"""


def run_page(folder, stop_at=0, number=signal.SIGTERM):
    runner = ["-c", RUNNER, str(stop_at), str(int(number))] if stop_at else ["page.py"]
    done = subprocess.run([sys.executable, *runner], cwd=folder, capture_output=True, text=True)
    assert done.returncode in ((-number, 128 + number) if stop_at else (0,)), done.stderr[-3000:]
    return done.stdout


def with_code():
    for page in PAGES[1:]:
        if code := "\n".join(BLOCK.findall(page.read_text())):
            needs = sorted(set(re.findall(HEAVY, code)))
            marks = [pytest.mark.slow, pytest.mark.soak][: len(needs)]  # Each takes long to import.
            yield pytest.param(page.name, code, needs, id=page.name, marks=marks)


@pytest.mark.slow_except("tutorial.md")
@pytest.mark.parametrize(("page", "code", "needs"), list(with_code()))
@pytest.mark.filterwarnings("ignore")
def test_the_code_of_a_page_runs_and_resumes(page, code, needs, tmp_path, no_alarms):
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
    no_alarms += ANNOUNCED.get(page, [])
    if ".loop(" in code:
        run_page(tmp_path, stop_at=2)
    run_page(tmp_path)


@pytest.mark.slow
def test_the_first_example_is_stopped_killed_finished_and_run_again(tmp_path, no_alarms):
    (tmp_path / "page.py").write_text(BLOCK.findall(PAGES[0].read_text())[0])
    run_page(tmp_path, stop_at=40)
    assert its.Saver(tmp_path / "checkpoints", {}).steps() == [40]
    run_page(tmp_path, stop_at=20, number=signal.SIGKILL)
    for _ in range(2):
        assert run_page(tmp_path) == f"{{'tokens': {100 * 8 * 2048}}}\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
