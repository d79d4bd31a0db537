"""Audits a script of docs/examples, which runs for each rank only until its pipelines are built."""

import ast
import contextlib
import functools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import iterstate as its
from iterstate.engine.iterator import Iterator
from iterstate.testing import audit


class Example(NamedTuple):
    """The expressions are evaluated among the script's globals, with `rank` and `world_size`."""

    arguments: str
    pipelines: list[str]  # Each gives a pipeline, or an iterator or a loader of one.
    world_size: int = 1
    against: str | None = None  # The validation set of the first.
    steps: int | None = None  # An endless pipeline needs it. Any other runs for two whole epochs.


class Stop(BaseException):
    """It ends a script or a function, and may carry a pipeline."""


class NoCluster:
    """In the place of Dask's client, it gives a pool of threads."""

    def __new__(cls, **_):
        return ThreadPoolExecutor(1)


def stop(*_, **__):
    raise Stop


def first_read(function, *args, **options):
    """Call a function until it begins to read a pipeline, and return that pipeline."""

    def give_up(_, recipe, *__, **___):
        raise Stop(its.Pipeline(recipe))

    try:
        with mock.patch.object(Iterator, "__init__", give_up):
            function(*args, **options)
    except Stop as stopped:
        return stopped.args[0]
    raise AssertionError(f"{function} has read no pipeline")


def names_in(tree, context):
    return {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, context)}


def binds(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    return names_in(statement, ast.Store)


def stand_in(rank, world_size):
    """Let this process pass for a rank, with no process group, cluster or saver."""
    stand_ins = {
        "iterstate.Saver": stop,
        "iterstate.integrations.torch.Group": lambda: SimpleNamespace(
            rank=rank, world_size=world_size
        ),
        "torch.distributed.init_process_group": lambda _: None,
        "distributed.Client": NoCluster,
    }
    for name, value in stand_ins.items():
        module, _, attribute = name.rpartition(".")
        if module in sys.modules:
            setattr(sys.modules[module], attribute, value)


def run_script(source, wanted, rank, world_size):
    """Run it up to its saver, or until it has set the wanted names, and return its globals."""
    body = ast.parse(source).body
    last = max(index for index, statement in enumerate(body) if binds(statement) & wanted)
    found = {"__name__": __name__, "rank": rank, "world_size": world_size, "first_read": first_read}
    stand_in(rank, world_size)
    with contextlib.suppress(Stop):
        exec(compile(ast.Module(body[: last + 1], []), "example", "exec"), found)
    return found


def print_reports(source, example):
    """Print a line of JSON for each pipeline. The script's libraries must have been imported."""
    sys.argv = ["example", *example.arguments.split()]
    expressions = [*example.pipelines, *filter(None, [example.against])]
    wanted = {name for one in expressions for name in names_in(ast.parse(one), ast.Load)}
    globals_of = functools.cache(functools.partial(run_script, source, wanted))

    def make(expression, rank, world_size):
        made = eval(expression, globals_of(rank, world_size))
        return made if isinstance(made, its.Pipeline) else its.Pipeline(made._pipelines()[0][0])

    for index, expression in enumerate(example.pipelines):
        against = example.against and not index and functools.partial(make, example.against)
        options = {"world_size": example.world_size, "epochs": 2, "steps": example.steps}
        report = audit(functools.partial(make, expression), against=against or None, **options)
        print("REPORT", json.dumps(report._as_dict()))
