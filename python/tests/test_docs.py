import re

import pytest

from support import REPOSITORY, run_python

NAMES = ("python.md", "events.md", "packing.md")
PAGES = "".join((REPOSITORY / "docs" / name).read_text() for name in NAMES)
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGES, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manuals_examples_run(example):
    assert run_python(example) == ""
