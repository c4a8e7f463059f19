"""The command line of a new Python that becomes the fork server, or a child."""

import sys
from collections.abc import Sequence
from pathlib import Path


def python_command(entry: str, descriptors: Sequence[int], preload: Sequence[str]) -> list[str]:
    """`entry` is a function of `server.py`."""
    start = (
        "import sys; sys.path.append(sys.argv.pop());"
        "import export_pipeline.isolation.server as server;"
        f"server.{entry}({list(descriptors)}, {list(preload)})"
    )
    # With -P, a `random.py` in the working directory cannot stand in for the real one.
    return [sys.executable, "-P", "-c", start, str(Path(__file__).parents[2])]
