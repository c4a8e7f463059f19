"""The errors that users are meant to read. Each message names the cause and the next step."""


class ExportError(ValueError):
    """An export failed or was refused. Shown without a traceback; the exit code is 1."""


class UsageError(ExportError):
    """The command line or the config is wrong, and nothing was run. The exit code is 2."""
