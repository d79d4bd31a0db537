"""What tells two functions apart, and what does not."""

import functools
import itertools
import linecache
import sys
import textwrap

import numpy as np
import pytest

from iterstate.engine.functions import identify
from tests.support import python

HEAD = "import argparse, collections, dataclasses, functools, logging, os, re, time, types\n"
NUMBERS = itertools.count()


def define(text, has_source=True):
    """Run a program as a notebook runs a cell, or with no source, and return its `fn`."""
    text, name, space = HEAD + textwrap.dedent(text), f"<cell {next(NUMBERS)}>", {"np": np}
    if has_source:
        linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), space)
    return space["fn"]


def compare(old, new, has_source=True):
    """Return "edit", "warning" or None, for a function that decides which elements come."""
    saved, present = (identify(define(text, has_source)) for text in (old, new))
    found = present.difference(saved, values_decide=True)
    return found and ("edit" if found.is_edit else "warning")


# Each gives other results if its `@` changes from 1 to 2.
EDITS = {
    "a constant": "fn = lambda x: x > @",
    "a global": "least = @\nfn = lambda x: x > least",
    "a closure": "fn = (lambda least: lambda x: x > least)(@)",
    "a default": "def fn(x, least=@): return x > least",
    "a keyword default": "def fn(x, *, least=@): return x > least",
    "a partial": "fn = functools.partial(lambda x, least: x > least, least=@)",
    "a partial of a builtin": "import operator\nfn = functools.partial(operator.lt, @)",
    "an argument": "args = argparse.Namespace(least=@)\nfn = lambda x: x > args.least",
    "a nested key": "c = {'data': {'least': @}}\nfn = lambda x: x > c['data']['least']",
    "a key with get": "c = {'least': @}\nfn = lambda x: x > c.get('least', 0)",
    "a class attribute": "class C: least = @\nfn = lambda x: x > C.least",
    "a set": "bad = {'a', 'b', @}\nfn = lambda x: x not in bad",
    "a set's method": "fn = {'a', @}.__contains__",
    "a table": "least = {'en': @}\nfn = lambda x: x['n'] > least[x['lang']]",
    "an array": "keep = np.arange(9) > @\nfn = lambda x: keep[x]",
    "a pattern": "word = re.compile('a{@}')\nfn = lambda x: word.match(x)",
    "a comprehension": "least = @\nfn = lambda x: [y for y in x if y > least]",
    "a helper's code": "def score(x): return x * @\nfn = lambda x: score(x) > 5",
    "a helper's global": "k = @\ndef score(x): return x * k\nfn = lambda x: score(x) > 5",
    "a list of checks": "cs = [bool, lambda x: x > @]\nfn = lambda x: all(c(x) for c in cs)",
    "a cached function": "@@functools.cache\ndef fn(x): return x > @",
    "a decorator": "def d(f): return lambda x: f(x)\n@@d\ndef fn(x): return x > @",
    "a list that is built": """
        size = @
        def fn(x):
            out = []
            out.append(x[:size])
            return out
    """,
    "a callable object": """
        class Keep:
            def __init__(self, least): self.least = least
            def __call__(self, x): return x > self.least
        fn = Keep(@)
    """,
    "a bound method and a property": """
        @@dataclasses.dataclass
        class Rules:
            least: int
            @@property
            def limit(self): return 2 * self.least
            def keep(self, x): return x > self.limit
        fn = Rules(@).keep
    """,
    "settings that look themselves up": """
        class Config(dict): __getattr__ = dict.__getitem__
        c = Config(least=@)
        fn = lambda x: x > c.least
    """,
    "a keyword among others": "fn = functools.partial(lambda x, **k: x > k['least'], least=@)",
    "keywords that are passed on": "fn = functools.partial(lambda x, **k: max(x, **k), default=@)",
    "the environment": "os.environ['LEAST'] = '@'\nfn = lambda x: x > int(os.environ['LEAST'])",
}
EDITS_SEEN_IN_SOURCE = {
    "an inherited method": """
        class Base:
            least = @
            def __call__(self, x): return x > self.least
        class Keep(Base):
            def __call__(self, x): return super().__call__(x)
        fn = Keep()
    """,
    "getenv": "os.environ['LEAST'] = '@'\nfn = lambda x: x > int(os.getenv('LEAST', 0))",
    "globals": "least = @\nfn = lambda x: x > globals()['least']",
    "vars": "args = argparse.Namespace(least=@)\nfn = lambda x: x > vars(args)['least']",
    "a getter": """
        args = argparse.Namespace(least=@)
        def get_args(): return args
        def fn(x):
            options = get_args()
            return x > options.least
    """,
    "a key beside a counter": "s = {'least': @}\ndef fn(x):\n s['n'] += 1\n return x > s['least']",
    "a table with a counter": "s = {'en': @, 'n': 0}\ndef fn(x):\n s['n'] += 1\n return s[x]",
    "a value that is also printed": "k = @\ndef fn(x):\n print(y := x + k)\n return y",
    "settings that are passed on": """
        args = argparse.Namespace(least=@)
        def keep(x, options): return x > options.least
        fn = lambda x: keep(x, options=args)
    """,
    "settings under another name": """
        args = argparse.Namespace(data=argparse.Namespace(least=@))
        def fn(x):
            data = args.data
            return x > data.least
    """,
}
# Each gives the same results for any `@`.
HARMLESS = {
    "an unused keyword": "fn = functools.partial(lambda x, n, **_: x > n, **{'n': 3, 'lr': @})",
    "an unread keyword": "fn = functools.partial(lambda x, **k: x > k['n'], n=3, lr=@)",
    "another argument": "args = argparse.Namespace(n=3, out='run@')\nfn = lambda x: x > args.n",
    "another key": "c = {'n': 3, 'out': 'run@'}\nfn = lambda x: x > c['n']",
    "a global of the parameter's name": "x = y = @\nfn = lambda x: [y for y in x]",
    "a global counter": "n = @\ndef fn(x):\n global n\n n += 1\n return x",
    "a nonlocal counter": """
        def make(n):
            def fn(x):
                nonlocal n
                n += 1
                return x
            return fn
        fn = make(@)
    """,
    "a counter in a dict": "n = {'a': @}\ndef fn(x):\n n['a'] += 1\n return x",
    "counters by key": "n = {1: @}\ndef fn(x):\n n[x] = n.get(x, 0) + 1\n return x",
    "a list of calls": "calls = [@]\nfn = lambda x: calls.append(x) or len(calls) > 0",
    "a counter in an object": """
        class Keep:
            calls = @
            def __call__(self, x):
                self.calls += 1
                return x
        fn = Keep()
    """,
    "an iterator": "import itertools\nn = itertools.count(@)\nfn = lambda x: next(n) >= 0",
    "a logger": "log = logging.getLogger('run@')\ndef fn(x):\n log.info(x)\n return x",
}
HARMLESS_IN_SOURCE = {
    "a getter's other key": "c = {'n': 3, 'out': @}\nget = lambda: c\nfn = lambda x: get()['n']",
    "a counter in a table": "s = {'a': {'n': @}}\ndef fn(x):\n s['a']['n'] += 1\n return s[x]",
    "a counter in globals": "n = @\ndef fn(x):\n globals()['n'] += 1\n return n",
    "the names of variables": """
        def fn(x@, *rest@, least@=3):
            size@ = sum(y@ for y@ in x@)
            return size@ > least@, rest@
    """,
    "the text of a log": "def fn(x):\n logging.info('try @')\n return x",
    "a line of progress": """
        start, rank = @, @
        def fn(x):
            elapsed = time.time() - start
            if rank == 0 and elapsed > 60:
                print(elapsed)
            return x
    """,
    "a log in the run's folder": """
        folder = 'run@'
        def reject(x, where):
            with open(where + '/rejected.txt', 'a') as file:
                file.write(x)
        def fn(x):
            if not x:
                reject(x, folder)
            return x
    """,
    "settings that are passed on": """
        c = {'n': 3, 'out': 'run@'}
        def keep(x, options): return x > options['n']
        fn = lambda x: keep(x, c)
    """,
}


def filled(text, number):
    return text.replace("@@", "\0").replace("@", str(number)).replace("\0", "@")


def cases(always, with_source):
    found = [(name, text, has) for name, text in always.items() for has in (True, False)]
    found += [(name, text, True) for name, text in with_source.items()]
    return [pytest.param(text, has, id=f"{name}-{has}") for name, text, has in found]


@pytest.mark.parametrize(("text", "has_source"), cases(EDITS, EDITS_SEEN_IN_SOURCE))
def test_what_changes_the_results_is_an_edit(text, has_source, monkeypatch):
    monkeypatch.setenv("LEAST", "")

    def identity(number):
        return identify(define(filled(text, number), has_source))

    saved = identity(1)
    assert identity(1).difference(saved, True) is None
    assert identity(2).difference(saved, True).is_edit


@pytest.mark.parametrize(("text", "has_source"), cases(HARMLESS, HARMLESS_IN_SOURCE))
def test_what_has_no_bearing_on_the_results_is_no_difference(text, has_source):
    assert compare(filled(text, 1), filled(text, 2), has_source) is None


@pytest.mark.parametrize("folder", ["'/scratch/job@/data'", "__import__('pathlib').Path('job@')"])
def test_a_path_is_never_an_edit(folder):
    text = f"folder = {folder}\nfn = lambda name: open(os.path.join(folder, name))"
    assert compare(filled(text, 1), filled(text, 2)) == "warning"


@pytest.mark.parametrize("has_source", [True, False])
def test_layout_comments_and_types_are_not_code(has_source):
    old = "def fn(x):\n    if x in {'a', 'b'}: return f'{x}!'\n    return max(x, 'c')"
    new = '''
        import json

        def fn(x: str) -> str:
            """Says it louder."""
            if x in {"a", "b"}:  # These are quiet.
                return f"{x}!"

            return max(
                x,
                "c",
            )
    '''
    assert compare(old, new, has_source) is None


def test_an_added_print_is_not_code():
    new = "def fn(x):\n print(x)\n if len(x) > 9:\n  logging.warning('long')\n return x"
    assert compare("def fn(x): return x", new) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("fn = lambda x, a=1: x > a", "fn = lambda x, b=2: x > b"),
        ("fn = lambda x, y: x > y", "fn = lambda y, x: x > y"),
        (
            "fn = functools.partial(lambda x, a, b: a < x < b, a=1, b=2)",
            "fn = functools.partial(lambda x, b, a: b < x < a, a=1, b=2)",
        ),
    ],
)
def test_new_names_hide_no_edit(old, new):
    assert compare(old, new) == "edit"


@pytest.mark.parametrize(
    "body",
    [
        "import rules.limits; return x > rules.limits.LEAST",
        "from rules import limits as own; return own.keep(x)",
        "from rules.limits import LEAST; return x > LEAST",
    ],
)
def test_a_module_that_the_function_imports_is_followed(body, tmp_path, monkeypatch):
    def identity(least):
        (folder := tmp_path / str(least) / "rules").mkdir(parents=True)
        (folder / "limits.py").write_text(f"LEAST = {least}\ndef keep(x): return x > LEAST")
        monkeypatch.syspath_prepend(folder.parent)
        found = identify(define(f"def fn(x):\n import this; {body}"))
        del sys.modules["rules"], sys.modules["rules.limits"]
        return found

    assert identity(2).difference(identity(1), True).is_edit
    assert "this" not in sys.modules


def test_lambdas_on_one_line_are_told_apart():
    first, second, outer = lambda x: x > 1, lambda x: x > 2, lambda y: lambda x: x > 1
    codes = [identify(fn).code[""][0] for fn in (first, second, outer(0), outer)]
    assert all(codes) and codes[0] == codes[2] and len(set(codes)) == 3


def test_another_python_is_compared_by_the_source_or_not_at_all():
    def from_another_python(identity):
        return identity._replace(code={"": (identity.code[""][0], "cp9.9 0")})

    for has_source in (True, False):
        saved = from_another_python(identify(define("fn = lambda x: x > 1", has_source)))
        assert identify(define("fn = lambda x: x > 1")).difference(saved) is None
        assert bool(identify(define("fn = lambda x: x > 2")).difference(saved)) == has_source


def test_the_digest_of_source_is_the_same_in_every_release():
    fn = define("def fn(x, k=2):\n    return [f'{y:>3}' for y in x if y > k] or None")
    assert identify(fn).stored()[1][""][0] == "0d9cebe5985c"
    assert identify(fn).values == {"<1>": "fb95a7322f5d"}


def test_a_file_that_is_edited_while_it_runs_is_not_believed():
    fn = define("fn = lambda x: x > 1")
    name = fn.__code__.co_filename
    linecache.cache[name] = 1, None, [HEAD, "fn = lambda x: x > 2"], name
    assert identify(define("fn = lambda x: x > 2")).difference(identify(fn)).is_edit


@pytest.mark.slow
def test_an_identity_is_the_same_in_every_process():
    code = """
        from iterstate.engine.functions import identify
        words, pairs = set("abcdefgh"), frozenset(zip("abcd", "efgh"))
        print(identify(lambda x: x in {"a", "b", "c"} or x in words or x in pairs, True))
    """
    assert python(code, env={"PYTHONHASHSEED": "1"}) == python(code, env={"PYTHONHASHSEED": "2"})


def test_no_value_is_stored_as_text():
    token = "a-secret-token"
    assert token not in repr(identify(functools.partial(lambda x, key: x + key + token, key=token)))


def test_a_property_is_not_run():
    class Lazy:
        @functools.cached_property
        def database(self):
            raise SystemExit

        def look_up(self, x):
            return self.database[x]

    assert identify(Lazy().look_up).name == "look_up"


def test_a_large_value_is_sampled_except_for_a_cache():
    def identities(changed_at):
        table = list(range(1_000_000))
        table[changed_at] = -1
        return [identify(table.__getitem__, thoroughly).values for thoroughly in (False, True)]

    assert [a == b for a, b in zip(identities(1), identities(2), strict=True)] == [True, False]


@pytest.mark.slow
def test_tokenizers_differ_by_their_vocabulary_and_not_by_their_folder_or_use(tmp_path):
    transformers, tokenizers = (
        pytest.importorskip("transformers"),
        pytest.importorskip("tokenizers"),
    )

    def tokenizer(size, folder):
        raw = tokenizers.ByteLevelBPETokenizer()
        raw.train_from_iterator(["the cat sat on the mat"] * 9, size, show_progress=False)
        raw = tokenizers.Tokenizer.from_str(raw.to_str())
        transformers.PreTrainedTokenizerFast(tokenizer_object=raw).save_pretrained(
            tmp_path / folder
        )
        return transformers.AutoTokenizer.from_pretrained(tmp_path / folder), raw

    def identities(wrapped, raw):
        functions = wrapped, wrapped.encode, raw.encode, lambda x: wrapped(x)["input_ids"]
        return [identify(fn, thoroughly) for fn in functions for thoroughly in (False, True)]

    saved, used = identities(*tokenizer(260, "a")), tokenizer(260, "b")
    used[0]("the cat", truncation=True, max_length=1)
    assert identities(*used) == saved
    for old, new in zip(saved, identities(*tokenizer(262, "c")), strict=True):
        assert new.difference(old, True).is_edit is False
