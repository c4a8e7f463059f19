"""Takes exports from settings to results: plans them, then runs the stages, on Beam or not."""
