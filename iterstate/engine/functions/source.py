"""Reading a function from its source, which is the same in every Python, but is not always there.

The source also shows which statements only report, such as a line of progress. The values that
those use, as the run's folder or its starting time, have no bearing on the function's results.
"""

import __future__

import ast
import functools
import linecache
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterator
from types import CodeType
from typing import Any, TypeAlias

from . import bytecode
from .uses import CALL, SUPER, Key, Module, Path, Reading, Use
from .values import short_digest

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# Some versions of Python fail if two threads build syntax trees at once.
_PARSING = threading.RLock()
os.register_at_fork(
    before=_PARSING.acquire, after_in_parent=_PARSING.release, after_in_child=_PARSING.release
)
_NOT_CODE = {"annotation", "returns", "ctx", "kind", "type_comment", "type_params"}
_LEAVES = (ast.Return, ast.Yield, ast.YieldFrom, ast.Raise, ast.Assert, ast.Break, ast.Continue)
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)
_LOGS = {"log", "debug", "info", "warn", "warning", "error", "exception", "critical"}
_WRITES = {"write", "writelines", "writerow", "write_text", "write_bytes", "dump", "flush"}
_PRINTS = {*_LOGS, "print", "pprint"}
_REPORTS = {*_PRINTS, *_WRITES, "makedirs", "mkdir", "touch", "sleep"}


@functools.lru_cache(4096)
def read(code: CodeType, filename: str) -> Reading | None:
    """Return the digest and uses of `code`, or None if its file is gone or has been edited."""
    text = "".join(linecache.getlines(filename))
    flags = code.co_flags & __future__.annotations.compiler_flag
    found, original = _definitions(text, flags), bytecode.read(code).digest
    for compiled, node in found.get((code.co_firstlineno, code.co_name), ()):
        if bytecode.read(compiled).digest == original:
            body = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
            uses = _Uses(body, code)
            spelled = _Spelling(body, code, uses.live).of(body)
            digest = short_digest([len(bytecode.parameters(code)), spelled])
            return Reading(digest, tuple(uses.found), uses.returns)
    return None


@functools.lru_cache(16)
def _definitions(text: str, flags: int) -> dict[tuple[int, str], list[tuple[CodeType, Definition]]]:
    """Return the functions of a file, compiled and parsed, by their first line and name."""
    try:
        with _PARSING, warnings.catch_warnings(action="ignore"):  # The import has given them.
            tree = ast.parse(text)
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # As in a notebook.
            codes = [compile(tree, "", "exec", flags, dont_inherit=True)]
    except (SyntaxError, ValueError, RecursionError, SystemError):
        return {}
    nodes: dict[tuple[int, str], list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            nodes.setdefault((line, getattr(node, "name", "<lambda>")), []).append(node)
    found: dict[tuple[int, str], list[tuple[CodeType, Definition]]] = {}
    for code in codes:  # The list grows as inner functions are found.
        codes += bytecode.nested(code)
        key = code.co_firstlineno, code.co_name
        candidates = nodes.get(key, [])
        if len(candidates) > 1:  # Of the lambdas on one line, take the innermost around its code.
            candidates = [node for node in candidates if _encloses(node, code)][-1:]
        found.setdefault(key, []).extend((code, node) for node in candidates)
    return found


def _encloses(node: Any, code: CodeType) -> bool:
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if d]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)


class _Spelling:
    """Spells a body without docstrings, types, prints, and the names of its own variables."""

    def __init__(self, body: list[Any], code: CodeType, live: Container[Any]) -> None:
        nodes: list[Any] = [node for statement in body for node in ast.walk(statement)]
        bound = {node.id for node in nodes if _is_target(node, ast.Name)}
        bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        bound |= {node.name for node in nodes if isinstance(node, ast.ExceptHandler)}
        self.own = bound - bytecode.global_names(code) - set(code.co_freevars)
        given = *bytecode.parameters(code), *bytecode.starred(code)
        self.numbers, self.live = {name: i for i, name in enumerate(given)}, live

    def of(self, node: Any) -> Any:
        """Return a syntax tree as lists, without what only some Pythons add."""
        match node:
            case list():
                return [self.of(part) for part in node if not self.is_idle(part)]
            case ast.Constant(value):
                return [value]
            case ast.JoinedStr(parts):
                return ["f", self.of([part for part in parts if getattr(part, "value", 1) != ""])]
            case ast.AnnAssign(target, value=ast.expr() as value):
                return self.of(ast.Assign([target], value))
            case ast.Name(name) | ast.arg(name) if name in self.own or name in self.numbers:
                return self.numbers.setdefault(name, len(self.numbers))
            case ast.ExceptHandler(kind, _, body):
                return ["except", self.of(kind), self.of(body)]
            case ast.AST():
                fields = [(n, self.of(v)) for n, v in ast.iter_fields(node) if n not in _NOT_CODE]
                present = (pair for pair in fields if pair[1] not in (None, []))
                return [type(node).__name__, *present]
        return node

    def is_idle(self, node: Any) -> bool:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()):
                return True
            case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(_, name))):
                only_prints = name in _PRINTS
            case ast.If(_, body, otherwise):
                only_prints = all(map(self.is_idle, body + otherwise))
            case _:
                return False
        assigns = (isinstance(part, ast.NamedExpr) for part in ast.walk(node))
        return only_prints and node not in self.live and not any(assigns)


class _Uses:
    """Finds what a function's body writes, and what it reads on the way to its results."""

    def __init__(self, body: list[Any], code: CodeType) -> None:
        self.locals = {*code.co_varnames, *code.co_cellvars}
        nodes: list[Any] = [node for statement in body for node in ast.walk(statement)]
        counts = Counter(node.id for node in nodes if _is_target(node, ast.Name))
        counts.update(bytecode.parameters(code))
        self.aliases: dict[str, Path] = {}  # After `data = args.data`, `data` stands for that path.
        self.naming: set[Any] = set()
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value):
                    if name in self.locals and counts[name] == 1 and (to := self.owner(value)):
                        self.aliases[name] = to
                        self.naming.add(node)
                case ast.Import(names):
                    for one in names:
                        module = one.name if one.asname else one.name.partition(".")[0]
                        self.aliases[one.asname or module] = (Module(module),)
                case ast.ImportFrom(module, names, level):
                    for one in names:
                        start = Module("." * level + (module or ""))
                        self.aliases[one.asname or one.name] = start, one.name
        returned = {self.owner(node.value) for node in nodes if isinstance(node, ast.Return)}
        self.returns = returned.pop() if len(returned) == 1 else ()
        self.find_live(body, self.decides)
        self.found = [*self.tests(), *(use for node in nodes for use in self.writes(node))]
        self.find_live(body, self.matters)
        for statement in nodes:
            if statement in self.live and statement not in self.naming:
                for part in _own_parts(statement):
                    self.found += self.reads(part, isinstance(statement, ast.Expr))

    def find_live(self, body: list[Any], rule: Callable[[Any, list[Any]], bool]) -> None:
        self.needed: set[str] = set()  # The variables that bear on the results.
        self.live: dict[Any, None] = {}  # The statements that do, in the order of their finding.
        known = -1
        while known != (known := len(self.needed) + len(self.live)):
            self.mark(body, rule)

    def mark(self, statements: list[Any], rule: Callable[[Any, list[Any]], bool]) -> bool:
        """Add those that bear on the results to `live`, and say whether there are any."""
        for statement in statements:
            inner = [node for node in ast.iter_child_nodes(statement) if isinstance(node, _BLOCKS)]
            own = [node for part in _own_parts(statement) for node in ast.walk(part)]
            if self.mark(inner, rule) or rule(statement, own):
                self.live[statement] = None
                self.needed.update(node.id for node in own if isinstance(node, ast.Name))
        return any(statement in self.live for statement in statements)

    def decides(self, statement: Any, own: list[Any]) -> bool:
        """Say whether a statement certainly bears on the results."""
        assigned = {node.id for node in own if _is_target(node, ast.Name)}
        leaves = any(isinstance(node, _LEAVES) for node in [statement, *own])
        return leaves or bool(assigned & self.needed)

    def matters(self, statement: Any, own: list[Any]) -> bool:
        """Say whether it may."""
        if self.decides(statement, own):
            return True
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(receiver, name))) if name in _REPORTS:
                return isinstance(receiver, ast.Name) and receiver.id in self.needed & self.locals
            case ast.Expr(ast.Call(ast.Name(name))):
                return name not in _REPORTS
            case ast.Expr():
                return True
        # An element may be changed in place under any local name.
        changed = [n for n in own if _is_target(n, ast.Attribute | ast.Subscript)]
        roots = {n.id for target in changed for n in ast.walk(target.value) if hasattr(n, "id")}
        return bool(roots & (self.needed | self.locals))

    def tests(self) -> Iterator[Use]:
        """Yield the containers that `live` searches. One that also gives items is a memo."""
        parts = [part for statement in self.live for part in _own_parts(statement)]
        nodes: list[Any] = [node for part in parts for node in ast.walk(part)]
        memos = {self.path(node.value) for node in nodes if isinstance(node, ast.Subscript)}
        for node in nodes:
            match node:
                case ast.Compare(_, [ast.In() | ast.NotIn()], [container]):
                    if (path := self.path(container)) and path not in memos:
                        yield Use(path, "test")

    def path(self, node: Any) -> Path:
        """Return the path that an expression is, or () if it is anything else."""
        match node:
            case ast.Name(name):
                return self.aliases.get(name, (name,)) if isinstance(node.ctx, ast.Load) else ()
            case ast.Attribute(owner, name):
                return (path := self.owner(owner)) and (*path, name)
            case ast.Subscript(owner, ast.Constant(key)):
                return self.item(owner, key)
        return ()

    def owner(self, node: Any) -> Path:
        """The same for an expression in which something is looked up, which may be a call."""
        match node:
            case ast.Call(ast.Name("super")):
                return (SUPER,)
            case ast.Call(ast.Name("globals")):
                return (Module(""),)
            case ast.Call(callee, [], []):
                return (path := self.path(callee)) and (*path, CALL)
        return self.path(node)

    def item(self, owner: Any, key: Any) -> Path:
        match owner:
            case ast.Call(ast.Name("vars"), [inner]) if type(key) is str:
                return (path := self.owner(inner)) and (*path, key)
        return (path := self.owner(owner)) and (*path, Key(key))

    def writes(self, node: Any) -> Iterator[Use]:
        if _is_target(node, ast.Name) and node.id not in self.locals:
            yield Use((node.id,), "assign")
        elif _is_target(node, ast.Attribute | ast.Subscript) and (path := self.path(node)):
            yield Use(path, "assign")
        elif _is_target(node, ast.Subscript):
            while isinstance(node, ast.Subscript | ast.Attribute):
                if path := self.path(node := node.value):
                    yield Use(path, "change")
                    break

    def reads(self, node: Any, is_dropped: bool = False) -> Iterator[Use]:
        if path := self.path(node):
            if not _is_target(node, ast.AST):
                yield Use(path)
            return
        parts: list[Any] = [*ast.iter_child_nodes(node)]
        match node:
            case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(key), *rest]) if (
                path := self.item(owner, key)
            ):
                yield Use(path)
                parts = rest
            case ast.Call(
                ast.Name("getenv") | ast.Attribute(_, "getenv"), [ast.Constant(key), *rest]
            ):
                yield Use((Module("os"), "environ", Key(key)))
                parts = rest
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *rest]) if (
                path := self.owner(owner)
            ):
                yield Use((*path, name))
                parts = rest
            case ast.Call(callee, positional, keywords) if path := self.path(callee):
                has_star = any(isinstance(argument, ast.Starred) for argument in positional)
                given: list[Any] = [(None if has_star else i, a) for i, a in enumerate(positional)]
                given += [(keyword.arg, keyword.value) for keyword in keywords]
                paths = {s: p for s, a in given if s is not None and (p := self.path(a))}
                yield Use(path, "run" if is_dropped else "read", tuple(paths.items()))
                parts = [argument for slot, argument in given if slot not in paths]
        for part in parts:
            yield from self.reads(part)


def _own_parts(statement: Any) -> list[Any]:
    """Return the expressions of a statement, without the statements in its blocks."""
    return [node for node in ast.iter_child_nodes(statement) if not isinstance(node, _BLOCKS)]


def _is_target(node: Any, kind: Any) -> bool:
    return isinstance(node, kind) and isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
