"""The audit raises no alarm on the manual's pipelines, and the guide shows a real report."""

import importlib.util
import runpy

import pytest

from ...support import ROOT
from ...test_docs import ANNOUNCED, DOCS, PAGES, blocks, libraries, run, servers, write_corpus  # noqa: F401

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
    no_alarms += ANNOUNCED.get(page, [])
    output = run(WATCHED.format(root=str(ROOT), code=CODE[page]))
    assert [line for line in output.splitlines() if line.startswith("AUDIT")] == []


@pytest.mark.slow
def test_the_guide_shows_the_report_of_its_script():
    pytest.importorskip("PIL")
    reports = runpy.run_path(DOCS / "images/audit.py")["reports"]()
    assert str(reports["poor"]) in PAGES["guides/audit.md"].read_text()
    assert reports["good"].problems == []
