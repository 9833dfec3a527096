"""The server's parts import each other in one direction only."""

import ast
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Each may import only those before it. A new protocol goes beside openai.
ORDER = [
    "errors",
    "options",
    "threads",
    "page",
    "monitoring",
    "engine",
    "http",
    "model",
    "openai",
    "app",
    "serve",
]


def test_each_part_imports_only_earlier_ones():
    imports = set()
    for file in (ROOT / "server").rglob("*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), ".".join(["top", *parts[:-1]]))
                names = [f"{module}.{alias.name}".split(".") for alias in node.names]
                imports |= {(parts[1], name[2]) for name in names if name[1] == "server"}
    assert ("openai", "model") in imports
    assert [(user, used) for user, used in imports if ORDER.index(used) > ORDER.index(user)] == []
