"""Check the dependency direction of the workspace. Usage: python3 .ci/check_imports.py [CRATE...]

1. No crate has an import cycle among its top-level modules.
2. In a layered crate, a module imports only modules that lib.rs declares before it.
3. A libtorch-free crate does not depend on torch-sys, including through dev-dependencies.

An import is a `crate::` or `super::` path outside comments, literals and test modules. A name
that the crate root re-exports counts as an import of the module that defines it.
"""

import argparse
import re
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

LAYERED_CRATES = ("fulmen-engine",)
LIBTORCH_FREE_CRATES = ("fulmen-state", "fulmen-engine", "fulmen-kernels")

TOKEN_PATTERN = re.compile(
    r"""
    (?P<ignored> //[^\n]*
      | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)
      | "(?:\\.|[^"\\])*"
      | '(?:\\.[^']*|[^'\\])' )
    | /\* | :: | (?:r\#)?\w+ | \S
    """,
    re.VERBOSE | re.DOTALL,
)
COMMENT_DELIMITER_PATTERN = re.compile(r"/\*|\*/")
TEST_ATTRIBUTE_PATTERN = re.compile(
    r"# \[ cfg \( (all \( )?(doc)?test\b[^]]*\] (# \[[^]]*\] )*(pub (\([^)]*\) )?)?mod\b"
)
ITEM_KEYWORDS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}

RustPath = tuple[str, ...]


class Token(NamedTuple):
    text: str
    line: int


class Import(NamedTuple):
    source: str
    target: str
    location: str

    def __str__(self) -> str:
        return f"  {self.location}: {self.source} imports {self.target}"


# Source module -> target module -> first import. Keys are in declaration order.
ImportGraph = dict[str, dict[str, Import]]


@dataclass
class Module:
    definitions: set[str] = field(default_factory=set)
    aliases: dict[str, RustPath] = field(default_factory=dict)
    globs: list[RustPath] = field(default_factory=list)
    # Each `crate::` or `super::` path with its location, and whether it is in a `use`.
    references: list[tuple[RustPath, str, bool]] = field(default_factory=list)


def tokenize(source: str) -> Iterator[Token]:
    """Yield the tokens of Rust `source`, without comments and string or character literals."""
    offset, line = 0, 1
    while match := TOKEN_PATTERN.search(source, offset):
        line += source.count("\n", offset, match.start())
        offset = match.end()
        if match[0] == "/*":
            depth = 1
            while depth and (delimiter := COMMENT_DELIMITER_PATTERN.search(source, offset)):
                depth += 1 if delimiter[0] == "/*" else -1
                offset = delimiter.end()
        elif not match["ignored"]:
            yield Token(match[0].removeprefix("r#"), line)
        line += source.count("\n", match.start(), offset)


def peek_text(tokens: deque[Token], index: int = 0) -> str:
    return tokens[index].text if index < len(tokens) else ""


def parse_path_tree(tokens: deque[Token], prefix: RustPath = ()) -> list[tuple[RustPath, Token]]:
    """Consume a path or a `use` tree. Return each full path with the name that it binds."""
    token = tokens.popleft()
    if token.text in ("$", "::"):  # `$crate::a`, `::std::fmt`
        return parse_path_tree(tokens, prefix)
    if token.text == "{":
        paths = []
        while peek_text(tokens) != "}":
            paths += parse_path_tree(tokens, prefix)
            if peek_text(tokens) == ",":
                tokens.popleft()
        tokens.popleft()
        return paths
    path = prefix if token.text == "self" and prefix else (*prefix, token.text)
    if peek_text(tokens) == "::":
        tokens.popleft()
        return parse_path_tree(tokens, path)
    name = path[-1]
    if peek_text(tokens) == "as":
        tokens.popleft()
        name = tokens.popleft().text
    return [(path, Token(name, token.line))]


def skip_test_module(tokens: deque[Token]) -> bool:
    """Consume the next item if it is a `#[cfg(test)]` module, and return whether it was."""
    if not TEST_ATTRIBUTE_PATTERN.match(" ".join(peek_text(tokens, i) for i in range(40))):
        return False
    depth = 0
    while True:
        text = tokens.popleft().text
        depth += (text == "{") - (text == "}")
        if depth == 0 and text in (";", "}"):
            return True


def make_absolute(scope: RustPath, path: RustPath) -> RustPath:
    """Resolve `path`, as written in the module `scope`, against the crate root."""
    if path[0] == "crate":
        return path[1:]
    for segment in path:
        if segment != "self":
            scope = scope[:-1] if segment == "super" else (*scope, segment)
    return scope


class Crate:
    """The module tree under `root_file`, which is a lib.rs or a main.rs."""

    def __init__(self, root_file: Path) -> None:
        self.source_directory = root_file.parent
        self.modules: dict[RustPath, Module] = {}
        self.parse_file(root_file, ())

    def parse_file(self, file: Path, module_path: RustPath) -> None:
        self.parse_module(deque(tokenize(file.read_text(encoding="utf-8"))), file, module_path)

    def parse_module(self, tokens: deque[Token], file: Path, module_path: RustPath) -> None:
        """Consume `tokens` through the module's closing brace, or to the end of `file`."""
        module = self.modules.setdefault(module_path, Module())
        depth = 0
        while tokens and depth >= 0:
            if peek_text(tokens) == "#" and skip_test_module(tokens):
                continue
            if peek_text(tokens) in ("crate", "super") and peek_text(tokens, 1) == "::":
                for path, name in parse_path_tree(tokens):
                    module.references.append((path, f"{file}:{name.line}", False))
                continue
            text = tokens.popleft().text
            depth += (text == "{") - (text == "}")
            if text == "use":
                for path, name in parse_path_tree(tokens):
                    if path[0] in ("crate", "super"):
                        module.references.append((path, f"{file}:{name.line}", True))
                    if depth == 0 and name.text == "*":
                        module.globs.append(path[:-1])
                    elif depth == 0:
                        module.aliases[name.text] = path
            elif text == "mod" and peek_text(tokens, 1) in ("{", ";"):
                child_path = (*module_path, tokens.popleft().text)
                if tokens.popleft().text == "{":
                    self.parse_module(tokens, file, child_path)
                else:
                    stem = self.source_directory.joinpath(*child_path)
                    child_file = stem.with_suffix(".rs")
                    child_file = child_file if child_file.exists() else stem / "mod.rs"
                    self.parse_file(child_file, child_path)
            elif text in ITEM_KEYWORDS and depth == 0:
                module.definitions.add(peek_text(tokens))

    def find_definition(self, path: RustPath, visited: set[RustPath]) -> RustPath | None:
        """Follow re-exports from the absolute `path`. Return None for another crate's item."""
        if path in self.modules:
            return path
        if path in visited:
            return None
        visited.add(path)
        scope, name = path[:-1], path[-1]
        if scope not in self.modules:  # An enum variant, or an item of another crate.
            return self.find_definition(scope, visited)
        module = self.modules[scope]
        if name in module.definitions:
            return path
        if name in module.aliases:
            target = make_absolute(scope, module.aliases[name])
            # An explicit re-export of a name with no visible definition: a macro generates it.
            parent = self.modules.get(target[:-1]) if len(target) > 1 else None
            is_generated = parent and target[-1] not in parent.aliases and not parent.globs
            return self.find_definition(target, visited) or (target if is_generated else None)
        for glob in module.globs:
            if definition := self.find_definition(make_absolute(scope, (*glob, name)), visited):
                return definition
        return None

    def build_import_graph(self) -> ImportGraph:
        graph: ImportGraph = {path[0]: {} for path in self.modules if len(path) == 1}
        for module_path, module in self.modules.items():
            for path, location, is_use in module.references if module_path else []:
                absolute = make_absolute(module_path, path)
                # `#[crate::hooks]` names a macro, even if there is a module `hooks`.
                if len(absolute) == 1 and absolute[0] in graph and not is_use:
                    continue
                definition = self.find_definition(absolute[:1], set())
                if definition and definition[0] in graph and definition[0] != module_path[0]:
                    edge = Import(module_path[0], definition[0], location)
                    graph[edge.source].setdefault(edge.target, edge)
        return graph


def find_shortest_cycle(graph: ImportGraph) -> list[Import]:
    """Return the edges of a shortest cycle, or an empty list if `graph` is acyclic."""
    queue = deque([edge] for edges in graph.values() for edge in edges.values())
    visited = set()
    while queue:
        route = queue.popleft()
        start, end = route[0].source, route[-1].target
        if start == end:
            return route
        if (start, end) not in visited:
            visited.add((start, end))
            queue.extend([*route, edge] for edge in graph[end].values())
    return []


def check_cycles(graph: ImportGraph) -> Iterator[str]:
    """Report edge-disjoint cycles, shortest first, until the remaining graph is acyclic."""
    remaining = {source: dict(edges) for source, edges in graph.items()}
    while cycle := find_shortest_cycle(remaining):
        names = " -> ".join([cycle[0].source, *(edge.target for edge in cycle)])
        yield "\n".join([f"import cycle: {names}", *map(str, cycle)])
        for edge in cycle:
            del remaining[edge.source][edge.target]


def check_declaration_order(graph: ImportGraph) -> Iterator[str]:
    order = list(graph)
    for edges in graph.values():
        for edge in edges.values():
            if order.index(edge.target) > order.index(edge.source):
                yield f"`{edge.target}` is declared after `{edge.source}` in src/lib.rs\n{edge}"


def check_libtorch_free(directory: Path) -> Iterator[str]:
    command = ["cargo", "tree", "--all-features", "--edges=normal,build,dev", "--prefix=none"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode != 0:
        yield f"`cargo tree` exited with status {result.returncode}\n{result.stderr}"
    elif re.search(r"^torch-sys v", result.stdout, re.MULTILINE):
        yield "depends on torch-sys; `cargo tree --all-features --invert torch-sys` shows the path"


def check_crate(directory: Path) -> Iterator[str]:
    """Yield one message for each violation in the package at `directory`."""
    root_files = [directory / "src" / name for name in ("lib.rs", "main.rs")]
    root_files = [file for file in root_files if file.exists()]
    if not root_files:
        yield f"{directory} has no src/lib.rs or src/main.rs"
        return
    for root_file in root_files:
        graph = Crate(root_file).build_import_graph()
        yield from check_cycles(graph)
        if directory.name in LAYERED_CRATES:
            yield from check_declaration_order(graph)
    if directory.name in LIBTORCH_FREE_CRATES:
        yield from check_libtorch_free(directory)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("crates", nargs="*", help="directory names under ./crates (default: all)")
    existing = {manifest.parent.name for manifest in Path("crates").glob("*/Cargo.toml")}
    # A renamed or missing crate must fail, or its rules would silently stop applying.
    default_names = sorted({*existing, *LAYERED_CRATES, *LIBTORCH_FREE_CRATES})
    names = parser.parse_args().crates or default_names
    errors = [f"{name}: {error}" for name in names for error in check_crate(Path("crates", name))]
    print("\n".join(errors) or f"Imports are valid in {', '.join(names)}.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
