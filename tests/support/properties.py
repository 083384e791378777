"""How many examples a property test tries."""

import os

from hypothesis import settings


def examples(count):
    """A decorator. `make verify` sets ALL_EXAMPLES and tries `count`, and other runs try a quarter of that."""
    return settings(max_examples=count if os.environ.get("ALL_EXAMPLES") else count // 4)
