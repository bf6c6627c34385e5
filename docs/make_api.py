"""Write docs/api.md from the docstrings: python docs/make_api.py

It reads the source, so that signatures stand as they were written, whatever is installed.
"""

import ast
import inspect
import re
from itertools import pairwise
from pathlib import Path

import qrgame

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

Every name that `qrgame` exports. [The library](library.md) shows them at work, and
[Notation](notation.md) defines the symbols. `python docs/make_api.py` writes this page from the
docstrings.

| In a signature | Means |
|---|---|
| `Floats`, `Ints`, `Sets` | NumPy arrays of float64, int64 and booleans |
| `GameKeys` | [The game file's keys](game-file.md) |
| `RewardsLike` | Numbers, [labelled values or a solution](library.md#what-goes-in) |
| `Model` | A `ChoiceModel`, or a dimod `BinaryQuadraticModel` |
| `Kind` | `"dm"`, `"zero-sum"`, `"payoff"` or an `OwnObjective` |
"""
SECTIONS = {
    "Games and records": ("game", "formats"),
    "Solving and evaluating": ("leader", "followers", "results", "optimise"),
    "Learning and planning": ("learning", "planning"),
    "Samplers": ("samplers", "oracle"),
    "The paper": ("paper",),
    "Errors and workers": ("runtime",),
}


def signature(node: ast.FunctionDef, name: str) -> str:
    arguments = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(node.args))
    returns = ast.unparse(node.returns).strip("'") if node.returns else "None"
    return f"{name}({arguments})" + (f" -> {returns}" if node.name != "__init__" else "")


def members(node: ast.ClassDef) -> list[str]:
    """A line for each field, and for each method that has a docstring of its own."""
    lines = []
    for item, after in pairwise([*node.body, None]):
        if isinstance(item, ast.AnnAssign):
            name = ast.unparse(item.target)
            default = f" = {ast.unparse(item.value)}" if item.value else ""
            code = f"{name}: {ast.unparse(item.annotation)}{default * ('field(' not in default)}"
            text = after.value.value if isinstance(after, ast.Expr) else ""
        elif isinstance(item, ast.FunctionDef) and (text := ast.get_docstring(item)):
            name, code = item.name, signature(item, item.name)
            if any("property" in ast.unparse(each) for each in item.decorator_list):
                code = code.replace("() ->", ":")
        else:
            continue
        if not name.startswith("_") or name == "__call__":
            lines.append(f"- `{code}`" + f": {' '.join(text.split())}" * bool(text))
    return lines


def definition(name: str) -> ast.ClassDef | ast.FunctionDef:
    return ast.parse(inspect.getsource(getattr(qrgame, name))).body[0]


def entry(name: str) -> str:
    node = definition(name)
    parts, body = [f"### {name}"], node.body if isinstance(node, ast.ClassDef) else []
    call = next((item for item in body if getattr(item, "name", "") == "__init__"), node)
    if isinstance(call, ast.FunctionDef):
        parts.append(f"`{signature(call, name)}`")
    parts.append(ast.get_docstring(node) or "")
    if isinstance(node, ast.ClassDef):
        for base in map(ast.unparse, node.bases):
            parts += [f"Extends [{base}](#{base.lower()})."] * (base in qrgame.__all__)
        parts.append("\n".join(members(node)))
    return "\n\n".join(filter(None, parts))


def page() -> str:
    parts = [HEAD.rstrip()]
    for title, folders in SECTIONS.items():
        names = [
            n for n in qrgame.__all__ if getattr(qrgame, n).__module__.split(".")[1] in folders
        ]
        parts += [f"## {title}", *map(entry, sorted(names, key=lambda n: (n[0].isupper(), n)))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
