import re

import pytest

from support import REPOSITORY, run_python

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manuals_examples_run(example):
    assert run_python(example) == ""
