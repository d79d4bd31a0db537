"""A MkDocs hook that makes links to source files work on the site, as they do in the repository.

Each example, and each file outside docs/ that a page links to, gets a page that shows its text.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
# The first branch matches fenced code and code spans, in which nothing is a link.
LINK = re.compile(r"(?s:(`+).*?\1)|\]\((?!\w+:|#)(?P<target>[^)#\s]+)")
LANGUAGES = {".py": "python", ".sbatch": "bash", ".toml": "toml", ".yml": "yaml"}


def needs_page(path):
    if path.is_relative_to(DOCS):
        return path.is_dir() or (path.suffix in LANGUAGES and path.is_file())
    return path.is_relative_to(ROOT) and path.exists()


def page_of(path):
    return f"source/{path.relative_to(ROOT).as_posix().removeprefix('.')}.md"


def content_of(path):
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        return title + "".join(f"- [`{x.name}`]({path.name}/{x.name}.md)\n" for x in listed(path))
    return f"{title}````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````\n"


def listed(folder):
    return [path for path in sorted(folder.iterdir()) if not path.name.startswith(("__pyc", "."))]


def on_files(files, config):
    wanted = {DOCS / "examples"}
    for file in files.documentation_pages():
        folder = (DOCS / file.src_uri).parent
        targets = filter(None, (match["target"] for match in LINK.finditer(file.content_string)))
        wanted.update(filter(needs_page, ((folder / target).resolve() for target in targets)))
    while wanted:
        if not files.get_file_from_path(uri := page_of(path := wanted.pop())):
            content = f"---\nsearch:\n  exclude: true\n---\n{content_of(path)}"
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, uri, content=content, inclusion=hidden))
            wanted.update(listed(path) if path.is_dir() else ())
    return files


def on_page_markdown(markdown, page, config, files):
    folder = (DOCS / page.file.src_uri).parent

    def redirect(match):
        if match["target"] and needs_page(path := (folder / match["target"]).resolve()):
            return f"]({os.path.relpath(DOCS / page_of(path), folder)}"
        return match[0]

    return LINK.sub(redirect, markdown)
