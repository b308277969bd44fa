import pytest

from sfda_numba._core.signatures import bind


def function(a, b=2, *, c=3):
    pass


def test_arguments_come_in_the_signatures_order():
    assert [*bind(function, (), {"c": 5, "a": 4}).items()] == [("a", 4), ("b", 2), ("c", 5)]


@pytest.mark.parametrize(
    ("positional", "keywords", "message"),
    [
        ((), {"b": 1}, "missing a required argument: 'a'"),
        ((1, 2, 3), {}, "too many positional"),
        ((1,), {"a": 1}, "multiple values for argument 'a'"),
        ((1,), {"d": 1}, "unexpected keyword argument 'd'"),
    ],
)
def test_bad_calls(positional, keywords, message):
    with pytest.raises(TypeError, match=message):
        bind(function, positional, keywords)
