"""Only the releases of the trainers that have passed our tests can be imported."""

import importlib
import re
import sys
import tomllib
import types

import pytest

from iterstate.integrations.common import RANGES, need_supported

from ..support import ROOT


@pytest.fixture
def install(monkeypatch):
    def install(name, version):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__version__=version))
        for module in [key for key in sys.modules if f"iterstate.integrations.{name}" in key]:
            monkeypatch.delitem(sys.modules, module)

    return install


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("transformers", "4.57.6"),
        ("transformers", "5.3.0"),
        ("transformers", "5.23.0"),
        ("transformers", "5.28.0.dev0"),
        ("lightning", "2.4.0"),
        ("lightning", "2.10.0"),
    ],
)
def test_another_release_is_an_error_at_import_that_names_the_range(install, name, version):
    pytest.importorskip("torch")
    install(name, version)
    with pytest.raises(
        ImportError, match="{}>={},<{}.* but {}".format(name, *RANGES[name], version)
    ):
        importlib.import_module(f"iterstate.integrations.{name}")


@pytest.mark.parametrize("name", RANGES)
def test_the_extra_has_the_same_range_and_its_first_release_is_tested(install, name):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert "{}>={},<{}".format(name, *RANGES[name]) in extras[name]
    (oldest,) = re.findall(rf"{name}==([\d.]+)", (ROOT / ".ci/versions").read_text())
    assert oldest == f"{RANGES[name][0]}.0"
    install(name, oldest)
    assert need_supported(name).__version__ == oldest
