"""The audit raises no alarm on the manual's pipelines, and the guide shows a real report."""

import importlib.util
import runpy

import pytest

from ...integrations import jobs
from ...support import ROOT
from ...test_docs import (
    ANNOUNCED,
    DOCS,
    PAGES,
    blocks,
    download_tokenizers,
    libraries,
    run,  # noqa: F401
    servers,  # noqa: F401
    write_corpus,
)

CODE = {page: "\n".join(blocks(page)) for page in PAGES if page != "README.md" and blocks(page)}
WATCHED = """
import sys
sys.path.append({root!r})
from tests.testing.auditing import watching
watching.watch()
{code}
watching.print_problems()
"""


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("page", CODE)
def test_the_pipelines_of_a_page_have_no_problem(page, run, tmp_path, no_alarms):  # noqa: F811
    if not all(map(importlib.util.find_spec, libraries(CODE[page]))):
        pytest.skip("a library of this page is not installed")
    if page.startswith("reference/"):
        write_corpus(tmp_path)
    download_tokenizers(CODE[page])
    no_alarms += ANNOUNCED.get(page, [])
    output = run(WATCHED.format(root=str(ROOT), code=CODE[page]))
    assert [line for line in output.splitlines() if line.startswith("PROBLEM")] == []


# For each example, the library that it needs, its ranks, and its arguments before the folder.
EXAMPLES = {
    "changing_a_run": ("numpy", 0, []),
    "other_data": ("numpy", 0, []),
    "switch_cached": ("numpy", 0, []),
    "own_stages": ("numpy", 0, []),
    "torch_loop": ("torch", 0, ["text.txt"]),
    "jax_optax": ("optax", 0, ["text.txt"]),
    "ddp_lanes": ("torch", 1, ["part-*.txt"]),
}


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_pipelines_of_an_example_have_no_problem(name, data, tmp_path):
    library, ranks, inputs = EXAMPLES[name]
    pytest.importorskip(library)
    lines = (data / "text/tinyshakespeare.txt").read_text().splitlines(keepends=True)
    (tmp_path / "text.txt").write_text("".join(lines[:1200]))
    for i in range(24):
        (tmp_path / f"part-{i}.txt").write_text("".join(lines[i::24]))
    code = (
        f"import runpy; runpy.run_path({str(DOCS / 'examples' / name)!r} + '.py', None, '__main__')"
    )
    (script := tmp_path / "watched.py").write_text(WATCHED.format(root=str(ROOT), code=code))
    output, _ = jobs.run(script, *(tmp_path / one for one in [*inputs, "run"]), ranks=ranks)
    assert any(line.startswith("AUDITED") for line in output)
    assert [line for line in output if line.startswith("PROBLEM")] == []


@pytest.mark.slow
def test_the_guide_shows_the_report_of_its_script():
    pytest.importorskip("PIL")
    reports = runpy.run_path(DOCS / "images/audit.py")["reports"]()
    assert str(reports["poor"]) in PAGES["guides/audit.md"].read_text()
    assert reports["good"].problems == []
