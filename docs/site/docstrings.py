"""A Griffe extension that has the examples in docstrings shown as console sessions."""

import re

import griffe


class Examples(griffe.Extension):
    """Griffe takes "Example:" for a note in Markdown, and only "Examples:" for code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
