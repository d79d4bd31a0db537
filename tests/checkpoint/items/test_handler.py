"""A new kind of item needs only a handler and its line in the table."""

import sqlite3
from contextlib import closing

import pytest

import iterstate as its
from iterstate.checkpoint.items import collection
from iterstate.checkpoint.items.handler import Handler


class DatabaseHandler(Handler):
    @staticmethod
    def kind_of(value):
        return "database" if isinstance(value, sqlite3.Connection) else None

    def state(self):
        return self.value.execute("pragma user_version").fetchone()[0]

    def loader(self, state, saved):
        if state < self.state():
            raise its.MismatchError("the database is newer. Use an older one")
        return lambda: self.value.execute(f"pragma user_version = {state}")


@pytest.fixture
def database(monkeypatch):
    monkeypatch.setattr(collection, "HANDLERS", (DatabaseHandler, *collection.HANDLERS))
    with closing(sqlite3.connect(":memory:")) as connection:
        yield connection


@pytest.mark.parametrize("replicated", [[], ["db"]])
def test_a_new_kind_is_saved_restored_and_exported(tmp_path, database, replicated):
    database.execute("pragma user_version = 7")
    with its.Saver(tmp_path, {"db": database}, replicated=replicated) as saver:
        saver.save(1, wait=False)
        database.execute("pragma user_version = 0")
    assert its.load(tmp_path) == {"db": 7}
    assert saver.restore() == 1
    assert database.execute("pragma user_version").fetchone() == (7,)


def test_its_refusal_names_the_item_and_changes_no_other(tmp_path, database):
    box = {"n": 1}
    saver = its.Saver(tmp_path, {"box": box, "db": database})
    saver.save(1)
    box["n"] = 2
    database.execute("pragma user_version = 7")
    with pytest.raises(its.MismatchError, match='does not fit "db": the database is newer'):
        saver.restore()
    assert box == {"n": 2}
