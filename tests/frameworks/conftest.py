import pytest

from sfda_numba._core.differentiation import Rule


@pytest.fixture
def asked_for(monkeypatch):
    """The names of the gradients that each backward pass is asked for."""
    asked, gradients = [], Rule.gradients
    monkeypatch.setattr(Rule, "gradients", lambda *x: asked.append(set(x[-1])) or gradients(*x))
    return asked
