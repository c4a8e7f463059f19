"""`export SOURCE MODEL_DIR`: one export, without a config and without Beam."""

import argparse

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
    # Imported late, so that neither --help nor a mistake in a flag waits for them.
    from export_pipeline.pipeline import arguments

    keys = settings_in(options) | {"source": options.source}
    settings, model_dir = arguments.one_export(keys, options.model_dir)
    report = arguments.report_file(options.report)

    from export_pipeline.pipeline.run import run_export
    from export_pipeline.plan.job import RunOptions

    with display.live(1) as watcher:
        run_options = RunOptions(options.force, options.dry_run, bool(report))
        results = [run_export(settings, model_dir, run_options, watcher)]
    return display.conclude(results, options, report)
