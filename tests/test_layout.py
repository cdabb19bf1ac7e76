"""The package's imports run one way, and device code knows nothing of the host's."""

import ast
import importlib.util

from .support import ROOT

# Each may import only those after it.
ORDER = [
    "__main__",
    "cli",
    "__init__",
    "tools",
    "modules",
    "functional",
    "settings",
    "checkpoints",
    "runtime",
    "tuning",
    "fallback",
    "launch",
    "kernels",
    "offline",
    "plan",
    "core",
]


def imports():
    """Pairs of a file, and the name of a module or attribute of the package that it imports."""
    for path in (ROOT / "tritongru").rglob("*.py"):
        relative = path.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), ".".join(relative.parent.parts)
                )
                yield from ((relative, f"{module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((relative, alias.name) for alias in node.names)


def test_imports_run_downward():
    ours = [(path, name) for path, name in imports() if name.startswith("tritongru.") and "__version__" not in name]
    assert len(ours) > 100
    for path, name in ours:
        assert ORDER.index(path.parts[1].removesuffix(".py")) <= ORDER.index(name.split(".")[1]), f"{path}: {name}"


def test_device_code_imports_no_torch():
    assert [(path, name) for path, name in imports() if "kernels" in path.parts and name.startswith("torch")] == []
