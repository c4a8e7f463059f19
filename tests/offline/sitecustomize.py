"""Python imports this at start-up, in every process that has this folder on its PYTHONPATH."""

import loopback_only

loopback_only.install()
