"""Putting our DataLoader in the place of torchdata's StatefulDataLoader."""

import importlib
import importlib.machinery
import importlib.util
import sys

from .dataloader import DataLoader

_PACKAGE = "torchdata.stateful_dataloader"


def replace_torchdata() -> None:
    """Make `torchdata.stateful_dataloader.StatefulDataLoader` our DataLoader.

    It is for frameworks that make or test for that class themselves. Call it first in each
    process, before you import them. torchdata need not be installed.

    Example:
        >>> from iterstate.integrations.torch import DataLoader, replace_torchdata
        >>> replace_torchdata()
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> StatefulDataLoader is DataLoader
        True
    """
    for name in "torchdata", _PACKAGE, f"{_PACKAGE}.stateful_dataloader":
        try:
            module = importlib.import_module(name)
        except ImportError:
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(sys.modules[parent], child, module)
        if name != "torchdata":
            vars(module)["StatefulDataLoader"] = DataLoader
    if importlib.util.find_spec("accelerate"):  # Its use_stateful_dataloader makes one too.
        importlib.import_module(".accelerate", __package__).install()
