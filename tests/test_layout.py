"""The package's three rules, its naming, and that `import minilow` loads no extra."""

import ast
import collections
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import minilow

ROOT = Path(__file__).parents[1]
FILES = sorted((ROOT / "minilow").rglob("*.py"))
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in FILES}
LAYERS = [
    {"cuda", "random", "utils"},
    {"kernels"},
    {"core"},
    {"function_hooks", "gradient_check", "initializers", "quantizers"},
    {"functions"},
    {"links"},
    {"datasets", "iterators", "optimizer_hooks", "optimizers", "serializers", "training"},
    {"distributed", "inference", "models"},
    {"compression", "interchange"},
    {"__init__", "__main__", "cli"},
]
FACADES = {"minilow.inference.__init__"}  # which offer names from above, where the manual shows them
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
STANDARD = {"_replace", "_asdict", "_fields", "_getframe"}  # documented parts of Python

every_file = pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def part_of(module):
    return module.split(".")[1]


def imports(node):
    """Yield (module, name) for all that is imported from minilow. A package is its `__init__`."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0), "imports are absolute"
        for alias in node.names:
            parts = [
                *(node.module.split(".") if isinstance(node, ast.ImportFrom) else ()),
                *alias.name.split("."),
            ]
            places = [(*stem, *end) for stem in (parts, parts[:-1]) for end in ((), ("__init__",))]
            if parts[0] == "minilow":
                yield (
                    next(".".join(p) for p in places if ROOT.joinpath(*p).with_suffix(".py") in TREES),
                    parts[-1],
                )
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


@every_file
def test_imports_point_downwards(path):
    own, parts = part_of(module_of(path)), {part_of(module) for module, _ in imports(TREES[path])}
    assert module_of(path) in FACADES or {part for part in parts if LEVEL[part] > LEVEL[own]} == set()


def test_the_only_cycle_is_inside_the_core():
    """Imports for annotations count too."""

    def unit(module):
        return "core" if part_of(module) == "core" else module

    needs = collections.defaultdict(set)
    for path, tree in TREES.items():
        own = unit(module_of(path))
        needs[own] |= {unit(module) for module, _ in imports(tree)} - {own}
    assert set(graphlib.TopologicalSorter(needs).static_order()) == set(needs)


def test_the_top_level_holds_only_modules_that_users_import():
    loose = {path.stem for path in FILES if path.parent.name == "minilow"}
    assert loose - set(minilow.__all__) == {"__init__", "__main__"}


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.startswith("__") and name != "_"


def defined_in(tree):
    """Yield the names that a file gives to methods, class attributes and attributes of `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr


def used_in(tree):
    """Yield the attributes that a file names, also in a string that it gives to `getattr` and the like."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "using_config")):
            yield from (argument.value for argument in node.args if isinstance(argument, ast.Constant))


DEFINED = collections.defaultdict(set)
for _path, _tree in TREES.items():
    DEFINED[part_of(module_of(_path))].update(defined_in(_tree))


@every_file
def test_no_package_reads_a_private_attribute_of_another(path):
    package = part_of(module_of(path))
    foreign = set(used_in(TREES[path])) - DEFINED[package] - STANDARD
    foreign |= {name for module, name in imports(TREES[path]) if part_of(module) != package}
    assert set(filter(is_private, foreign)) == set()


@every_file
def test_only_the_quantizers_ask_which_class_one_has(path):
    """Elsewhere such a class is only made, or named in an annotation; its name is never compared."""
    classes = {*minilow.quantizers.__all__, "ActivationBinarizer", "BlockFormat"}
    asked = []
    for node in ast.walk(TREES[path]):
        is_test = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        if is_test or isinstance(node, ast.Compare | ast.MatchClass):
            words = {getattr(x, field, None) for x in ast.walk(node) for field in ("id", "attr", "value")}
            if words & classes or (is_test and "quantizer" in ast.unparse(node.args[0])):
                asked.append(ast.unparse(node))
    assert part_of(module_of(path)) == "quantizers" or asked == []


def test_no_module_has_a_private_name_and_no_two_classes_share_one():
    assert [path.name for path in FILES if is_private(path.name)] == []
    places = collections.defaultdict(list)
    for path, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                places[node.name].append(part_of(module_of(path)))
    # As in Chainer, a link may have the name of the function that it calls.
    assert {name for name, parts in places.items() if parts[1:] and parts != ["functions", "links"]} == set()


def test_importing_is_quiet_and_loads_no_extra():
    extras = {"cupy", "matplotlib", "mpi4py", "onnx", "onnxruntime", "PIL", "safetensors", "torch"}
    code = f"import sys, minilow; sys.exit(', '.join({extras} & set(sys.modules)) or 0)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
