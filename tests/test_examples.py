import re

from tests.processes import python


def test_quickstart():
    printed = python("docs/examples/quickstart.py")
    assert float(re.search(r"largest output: (\S+)", printed)[1]) < 1e-5
    with_phase, with_decay = map(float, printed.split()[-2:])
    assert with_phase == 1
    assert with_decay < 0.21
