"""`export SOURCE MODEL_DIR`: one export, without a config and without Beam."""

import argparse
from functools import partial

from export_pipeline.cli import display
from export_pipeline.config.flags import add_setting_flags, settings_in

HELP = "Publish one model as the next version in a folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="file.py:function, a SavedModel, a Keras file, a checkpoint or a tf.Transform output",
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a folder, gs:// or s3://")
    display.add_shared_flags(parser)
    add_setting_flags(parser)


def run(options: argparse.Namespace) -> int:
    from export_pipeline.pipeline.run import run_export  # Late, so that --help does not wait.

    keys = settings_in(options) | {"source": options.source}
    return display.show(partial(run_export, keys, options.model_dir), options)
