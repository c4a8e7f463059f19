"""Where a run keeps models between stages."""

import tempfile

from export_pipeline import storage
from export_pipeline.storage.locations import loads_from


def home_for(output: str, *, workers_elsewhere: bool) -> str:
    """On the output's own disk, publishing links files in place of copying them."""
    if storage.is_remote(output):
        return storage.join(output, ".staging") if workers_elsewhere else tempfile.gettempdir()
    return output if loads_from(output) else tempfile.gettempdir()
