"""Imports run one way, and the wheel has every package."""

import ast
import importlib.util
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {"sfda_numba": "sfda_numba", "cuda_kernels": "sfda_numba._cuda"}

# A part imports only from itself and from the rows above its own.
LAYERS = [
    ["_cuda"],
    ["_core"],
    ["softmax._problem"],
    ["softmax._inputs", "softmax._budget", "softmax._merging"],
    ["_core.backend"],
    ["reference", "softmax._planning"],
    ["softmax._driver"],
    ["_cpu"],
    ["_gpu"],
    ["_backends"],
    ["delta", "softmax", "_layer"],
    ["__init__", "memories", "reductions", "template", "torch", "jax", "dask"],
    ["_gaussian_sum"],
    ["_check", "transformers", "sklearn", "stats"],
    ["__main__"],
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
SHARED = (
    "_core.backend",
    "_core.problems",
    "_core.layer",
    "_core.progress",
    "_core.blas",
    "softmax._problem",
)
PLUMBING = tuple(f"sfda_numba.{name}." for name in SHARED)


def modules():
    for folder, package in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            if parts[0] != "_cuda":  # a link to the other folder
                yield ".".join([package, *parts]), path


def imports(module, path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)


def part_of(module):
    """The innermost part that holds it."""
    names = module.split(".")[1:]
    return next((x for x in (".".join(names[:2]), *names[:1]) if x in LEVELS), "__init__")


def test_imports_run_one_way():
    for module, path in modules():
        part = part_of(module)
        assert part != "__init__" or module == "sfda_numba.__init__", f"{module} has no layer"
        for name in imports(module, path):
            if name.split(".")[0] == "sfda_numba" and (other := part_of(name)) != part:
                assert LEVELS[other] < LEVELS[part], f"{module} imports {name}"
                if "reference" in (part, other):  # it shares no code with the kernels
                    is_adapter = module in ("sfda_numba._backends", "sfda_numba.reference.backend")
                    assert name.startswith(PLUMBING) or is_adapter, module


def test_every_package_is_listed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = {module.rpartition(".")[0] for module, _ in modules()}
    assert packages == set(project["tool"]["setuptools"]["packages"])
