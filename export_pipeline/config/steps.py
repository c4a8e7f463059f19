"""The steps under `weights`."""

from export_pipeline.config.fields import Section


class WeightStep(Section):
    """One step: exactly one of its keys is set."""
