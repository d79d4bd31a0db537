"""Every example in a docstring runs, and every public name has one and describes its parameters."""

import ast
import doctest
import importlib
import inspect
import re

import pytest

from .support import ROOT

HEAVY = re.compile(r"\b(torch|tensor|jax|lightning|transformers|orbax|tensorflow|keras)\b")
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "iterstate").rglob("*.py"))
}
# The engine makes these objects and hands them out, so nobody calls their constructors.
HANDED_OUT = {"Iterator"}
# Lightning's own code uses a part of torch that is deprecated.
lightning_warns = pytest.mark.filterwarnings("ignore:.*LeafSpec.*deprecated")


def examples():
    """Find the examples in the source text, so that collecting them imports no heavy library."""
    for module, path in SOURCES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text, name = ast.get_docstring(node) or "", getattr(node, "name", "")
                if ">>>" in text:
                    needs = set(HEAVY.findall(module + " " + text[text.index(">>>") :]))
                    needs = sorted({"torch" if word == "tensor" else word for word in needs})
                    marks = [pytest.mark.slow, lightning_warns] * bool(needs)
                    yield pytest.param(text, needs, id=f"{module}.{name}", marks=marks)


@pytest.mark.parametrize(("text", "needs"), list(examples()))
def test_an_example_gives_what_it_shows(text, needs, tmp_path, monkeypatch):
    for library in needs:
        pytest.importorskip(library)
    if "replace_torchdata" in text:  # Other tests need the class that this example replaces.
        package = pytest.importorskip("torchdata.stateful_dataloader")
        for module in package, package.stateful_dataloader:
            monkeypatch.setattr(module, "StatefulDataLoader", module.StatefulDataLoader)
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, "example", None, 0)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert attempted and not failed, "".join(report)


def gaps(name, thing):
    """List what the docstring of a function, class or property lacks."""
    text = inspect.getdoc(thing) or ""
    if ">>>" not in text:
        yield f"{name} has no example"
    function = thing.__init__ if inspect.isclass(thing) else thing
    if inspect.isroutine(function) and getattr(function, "__module__", "").startswith("iterstate"):
        described = re.search(r"^Args:\n((?: .*\n?)*)", text, re.MULTILINE)
        labels = re.findall(r"^    ([\w*, ]+): \S", described[1] if described else "", re.MULTILINE)
        for parameter in inspect.signature(function).parameters:
            if parameter not in ("self", "cls", *re.findall(r"\w+", " ".join(labels))):
                yield f"{name} does not describe {parameter}"


def public_modules():
    for module, path in SOURCES.items():
        if "\n__all__ = " in path.read_text():
            yield pytest.param(module, marks=[pytest.mark.slow] * bool(HEAVY.search(module)))


@pytest.mark.parametrize("module", list(public_modules()))
def test_public_names_have_an_example_and_describe_their_parameters(module):
    for library in HEAVY.findall(module):
        pytest.importorskip(library)
    found, missing = importlib.import_module(module), []
    for name in sorted(set(found.__all__) - HANDED_OUT):
        missing += gaps(name, getattr(found, name))
    assert missing == []


@pytest.mark.parametrize("name", ["Pipeline", "Loader", "Switch", "Gathered", "Saver", "GlobalRNG"])
def test_public_methods_have_an_example_and_describe_their_parameters(name):
    members = inspect.getmembers(getattr(importlib.import_module("iterstate"), name))
    assert [gap for key, member in members if key[0] != "_" for gap in gaps(key, member)] == []


def test_a_missing_example_or_parameter_is_found():
    def scale(x, factor):
        """Multiply by factor.

        Args:
            x: A number.
        """

    scale.__module__ = "iterstate"
    assert list(gaps("f", scale)) == ["f has no example", "f does not describe factor"]
