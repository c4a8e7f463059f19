"""Self-contained HTML pages about a run or a diff. They load nothing from anywhere."""
