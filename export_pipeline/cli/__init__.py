"""The `export-pipeline` command.

Each subcommand is a module with `HELP`, `add_arguments(parser)` and `run(options) -> int`.
"""
