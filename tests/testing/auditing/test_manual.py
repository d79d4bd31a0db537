"""The audit raises no alarm on the manual's pipelines, and the guide shows a real report."""

import importlib.util
import re
import runpy

import pytest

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
watching.print_problems(globals())
"""
HAS_PIPELINE = re.compile(r"\bits\.(range|files|read_\w+|from_\w+)\(")
FAILING = {"reference/state.md": ["ZeroDivisionError"]}  # Its pipeline fails on purpose.
# The first has mistakes on purpose, which the last test finds. The second audits itself.
ABOUT_AUDITS = "guides/audit.md", "reference/audit.md"


def lines_of(output, kind):
    return [line.partition(" ")[2] for line in output.splitlines() if line.startswith(f"{kind} ")]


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
    assert lines_of(output, "PROBLEM") == []
    assert lines_of(output, "FAILED") == FAILING.get(page, [])
    if HAS_PIPELINE.search(CODE[page]) and page not in [*ABOUT_AUDITS, *FAILING]:
        assert lines_of(output, "AUDITED")


@pytest.mark.slow
def test_a_mistake_on_a_page_would_be_found(run):  # noqa: F811
    for use in "list({})", "unread = {}":
        code = use.format("its.range(100).shard(0, 2).shard(0, 2)")
        output = run(WATCHED.format(root=str(ROOT), code=f"import iterstate as its; {code}"))
        assert "divided already" in lines_of(output, "PROBLEM")[0]


@pytest.mark.slow
def test_the_guide_shows_the_report_of_its_script():
    pytest.importorskip("PIL")
    reports = runpy.run_path(DOCS / "images/audit.py")["reports"]()
    assert str(reports["poor"]) in PAGES["guides/audit.md"].read_text()
    assert reports["good"].problems == []
