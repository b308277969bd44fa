"""The manual's pictures at a tiny size, its list of names, and its code that isn't a doctest."""

import importlib
import inspect
import re

import pytest
from matplotlib.image import imread

import sfda_numba
from docs.pictures import cities, errors, scaling
from tests.processes import ROOT, python

MODULES = ["", ".dask", ".delta", ".jax", ".memories", ".reductions", ".template", ".torch"]
MODULES += [".sklearn", ".stats", ".transformers"]
NEED_A_GPU = {"gpu.md"}


@pytest.fixture
def picture(tmp_path):
    yield tmp_path / "picture.png"
    assert imread(tmp_path / "picture.png").std() > 0


def test_errors(picture):
    assert 0 < errors.draw(picture, n=2000, dimensions=[1], scales=[10]) <= 1


def test_cities(picture):
    assert cities.draw(picture, pixels_per_degree=1) == pytest.approx(len(cities.cities()), 0.01)


def test_scaling(picture):
    curves = scaling.draw(picture, tokens=[64], points=[256], rounds=1, seconds=0.01)
    assert {"sfda", "onnxruntime", "attention, d = 3", "PyTorch"} <= set(curves)


@pytest.mark.parametrize("name", [f"sfda_numba{suffix}" for suffix in MODULES])
def test_the_reference_lists_every_public_name(name):
    sections = (ROOT / "docs" / "api.rst").read_text("utf-8").split(".. module:: ")
    (section,) = (text for text in sections if text.startswith(f"{name}\n"))
    module = importlib.import_module(name)
    public = set(module.__all__)
    if module is not sfda_numba:
        public -= {x for x in public if getattr(module, x) is getattr(sfda_numba, x, None)}
    assert set(re.findall(r"^   (\w+)$", section, re.MULTILINE)) == public


@pytest.mark.parametrize("name", [f"sfda_numba{suffix}" for suffix in MODULES])
def test_help_does_not_expand_type_aliases(name):
    module = importlib.import_module(name)
    for public in (getattr(module, x) for x in module.__all__):
        for _, x in inspect.getmembers(public) if inspect.isclass(public) else [(name, public)]:
            if inspect.isfunction(x) and x.__module__.startswith("sfda_numba"):
                assert "numpy." not in str(inspect.signature(x)), x


def plain_blocks():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            if not block.startswith(">>>") and page.name not in NEED_A_GPU:
                yield pytest.param(block, id=page.name)


@pytest.mark.parametrize("block", list(plain_blocks()))
def test_plain_code_runs(block):
    python("-c", block)
