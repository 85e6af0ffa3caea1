"""Reads the user's source for what a search should have reached: recovery code, and `sometimes`.

A file may hold other programs too, as a test file does. So only a function that ran counts, and
whatever is named by one that counts.
"""

import ast
import dataclasses
import linecache
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from monarch.sim._lines import Line
from monarch.sim._patching import user_namespaces

_Name = tuple[str, str]  # a file, and a name in it; "" stands for the module itself
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_REEXPORTS_MAX: Final = 4


class UnrunLine(NamedTuple):
    """The first of some lines of recovery code that no run reached.

    Attributes:
        path: The file.
        line: The line's number.
        block: What it is in: "except", "finally" or "__supervise__".
        text: Its source.
    """

    path: str
    line: int
    block: str
    text: str


@dataclasses.dataclass(eq=False)
class _Scope:
    """A module, a class or a function, without the ones that it defines."""

    path: str
    node: ast.Module | _Definition
    parent: "_Scope | None"
    nodes: list[ast.AST]

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "")

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)


class Source:
    def __init__(self, lines: Iterable[tuple[Line, bool]]) -> None:
        """Takes the lines that ran, each with whether that was during an import."""
        self._ran: defaultdict[str, set[int]] = defaultdict(set)
        in_runs = set()
        for (path, number), is_import in lines:
            self._ran[path].add(number)
            if not is_import:
                in_runs.add((path, number))
        paths = sorted({path for path, _ in in_runs})
        known = {*self._ran, *(namespace.get("__file__") or "" for namespace in user_namespaces())}
        scopes: list[_Scope] = []
        imports: dict[_Name, _Name] = {}
        for path in paths:
            scopes += (its_scopes := _read(path))
            imports |= (its_imports := _imports(its_scopes, sorted(known)))
            paths += sorted({other for other, _ in its_imports.values()} - set(paths))
        self._scopes = _that_count(scopes, in_runs, imports)

    def marks(self) -> list[str]:
        names = [
            name
            for scope in self._scopes
            for node in scope.nodes
            if isinstance(node, ast.Call)
            and "sometimes" in (getattr(node.func, "id", ""), getattr(node.func, "attr", ""))
            for name in (*node.args[:1], *(it.value for it in node.keywords if it.arg == "name"))
        ]
        return [it.value for it in names if isinstance(it, ast.Constant) and type(it.value) is str]

    def unrun(self) -> list[UnrunLine]:
        found: dict[Line, UnrunLine] = {}
        for scope in self._scopes:
            for block, body in _recovery_code(scope):
                for number in self._gaps(body, self._ran[scope.path]):
                    text = linecache.getline(scope.path, number).strip()
                    found.setdefault(
                        (scope.path, number), UnrunLine(scope.path, number, block, text)
                    )
        return sorted(found.values())

    def _gaps(self, body: list[ast.stmt], ran: set[int]) -> Iterator[int]:
        """Where each stretch of statements that never ran begins."""
        for statement in filter(_has_code, body):
            if ran.isdisjoint(range(statement.lineno, (statement.end_lineno or 0) + 1)):
                yield statement.lineno
                return
            if not isinstance(statement, _Definition):
                for holder in (statement, *getattr(statement, "cases", ())):
                    for field in ("body", "orelse"):
                        yield from self._gaps(getattr(holder, field, []), ran)


def _has_code(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    is_declaration = isinstance(statement, ast.AnnAssign) and statement.value is None
    return not (is_text or is_declaration or isinstance(statement, ast.Global | ast.Nonlocal))


def _recovery_code(scope: _Scope) -> Iterator[tuple[str, list[ast.stmt]]]:
    for node in scope.nodes:
        if isinstance(node, ast.ExceptHandler):
            yield "except", node.body
        elif isinstance(node, ast.Try | ast.TryStar):
            yield "finally", node.finalbody
    if scope.name == "__supervise__":
        yield scope.name, scope.node.body


def _read(path: str) -> list[_Scope]:
    try:
        scopes = [_Scope(path, ast.parse("".join(linecache.getlines(path))), None, [])]
    except (SyntaxError, ValueError):  # a template, or a file that has changed since
        return []
    for scope in scopes:
        scope.nodes += [*scope.node.body, *getattr(scope.node, "bases", ())]
        for node in scope.nodes:
            if isinstance(node, _Definition):
                scopes.append(_Scope(path, node, scope, []))
            else:
                scope.nodes += ast.iter_child_nodes(node)
    return scopes


def _imports(scopes: list[_Scope], paths: list[str]) -> dict[_Name, _Name]:
    """What each name that a file imports from the user's other files stands for."""

    def find(module: str) -> str | None:
        stem = "/" + module.strip(".").replace(".", "/")
        return next(
            (it for it in paths if it.endswith((f"{stem}.py", f"{stem}/__init__.py"))), None
        )

    found = {}
    for scope, node in ((it, node) for it in scopes for node in it.nodes):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parent = getattr(node, "module", None) or ""
            local = (scope.path, (alias.asname or alias.name).rpartition(".")[2])
            if path := find(f"{parent}.{alias.name}"):
                found[local] = (path, "")
            elif parent and (path := find(parent)):
                found[local] = (path, alias.name)
    return found


def _names_in(scope: _Scope, imports: dict[_Name, _Name]) -> Iterator[_Name]:
    for node in scope.nodes:
        name = (scope.path, node.id) if isinstance(node, ast.Name) else None
        if isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", None) or getattr(node.value, "attr", "")
            path, inner = imports.get((scope.path, owner), ("", "unknown"))
            name = None if inner else (path, node.attr)
        for _ in range(_REEXPORTS_MAX):
            if name is not None:
                yield name
                name = imports.get(name)


def _that_count(scopes: list[_Scope], ran: set[Line], imports: dict[_Name, _Name]) -> list[_Scope]:
    counted: dict[_Scope | None, None] = {}
    names: set[_Name] = set()
    attributes = {"__init__", "__supervise__", "__cleanup__"}

    def has_run(scope: _Scope) -> bool:
        first = getattr(scope.node, "lineno", 0)  # a `def` runs in the scope around it
        numbers = (node.lineno for node in scope.nodes if isinstance(node, ast.stmt))
        return any(number != first and (scope.path, number) in ran for number in numbers)

    def is_named(scope: _Scope) -> bool:
        parent = scope.parent
        if parent is not None and parent.is_class:
            return parent in counted and scope.name in attributes
        is_visible = parent is not None and (parent.parent is None or parent in counted)
        return is_visible and (scope.path, scope.name) in names

    fresh = [scope for scope in scopes if has_run(scope)]
    fresh += [it.parent for it in fresh if it.parent is not None and it.parent.is_class]
    while fresh:
        counted.update(dict.fromkeys(fresh))
        for scope in fresh:
            names.update(_names_in(scope, imports))
            attributes.update(n.attr for n in scope.nodes if isinstance(n, ast.Attribute))
        fresh = [scope for scope in scopes if scope not in counted and is_named(scope)]
    return [scope for scope in scopes if scope in counted]
