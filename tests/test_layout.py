"""Imports point downwards only, and `import minilow` loads no extra."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "minilow"
LAYERS = [
    {"cuda", "random", "utils"},
    {"kernels"},
    {"configuration", "function", "graph", "hooks", "link", "operators", "reporter", "variable"},
    {"function_hooks", "gradient_check", "initializers", "quantizers"},
    {"functions"},
    {"links"},
    {"datasets", "iterators", "optimizer_hooks", "optimizers", "serializers", "training"},
    {"distributed", "inference"},
    {"__init__", "__main__", "released_paths"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported_parts(path):
    """Yield the top-level parts of minilow that a file imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, part, *_ = f"{prefix}{alias.name}.__init__".split(".")
                if top == "minilow":
                    yield part if part in LEVEL else "__init__"


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda p: str(p.relative_to(PACKAGE)))
def test_imports_point_downwards(path):
    own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    parts = set(imported_parts(path))
    assert {part for part in parts if LEVEL[part] > LEVEL[own]} == set()
    if own in LAYERS[2]:
        assert "kernels" not in parts, "the autograd core knows no kernel"


def test_importing_is_quiet_and_loads_no_extra():
    extras = {"cupy", "matplotlib", "mpi4py", "onnx", "onnxruntime", "PIL", "torch"}
    code = f"import sys, minilow; sys.exit(', '.join({extras} & set(sys.modules)) or 0)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
