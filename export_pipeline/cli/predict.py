"""`predict MODEL INPUT OUTPUT`: batch inference."""

import argparse

from export_pipeline.cli import terminal
from export_pipeline.config.flags import add_encoding_flag

HELP = "Run a model over a file of rows, and write a row of answers for each, in order."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a SavedModel, its versions, a Keras file")
    parser.add_argument("input", metavar="INPUT", help="any format of samples, or lines of text")
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help="a .jsonl, .csv, .parquet or .tfrecord file, gs:// or s3://",
    )
    parser.add_argument(
        "--keep",
        metavar="COLUMN,…",
        action="extend",
        type=lambda text: [word.strip() for word in text.split(",") if word.strip()],
        default=[],
        help="columns of INPUT to put in front of the answers; NEW=COLUMN renames one",
    )
    parser.add_argument("--signature", metavar="NAME", help="default: serving_default")
    parser.add_argument("--batch_size", metavar="N", type=int, default=256, help="default: 256")
    parser.add_argument(
        "--label", metavar="COLUMN", help="the label, where all other columns make up one input"
    )
    add_encoding_flag(parser)
    parser.add_argument("--force", action="store_true", help="replace OUTPUT, whatever it holds")
    parser.epilog = "Beam's options go after a bare --. Exit 1 if any row was rejected."


def run(options: argparse.Namespace) -> int:
    from export_pipeline import storage
    from export_pipeline.predict.launch import PredictRequest, predict_file

    model, rows, output = map(storage.absolute, (options.model, options.input, options.output))
    keys = ("signature", "batch_size", "beam_options", "label", "encoding", "force", "keep")
    request = PredictRequest(model, rows, output, **{key: getattr(options, key) for key in keys})
    with terminal.progress("predicting"):
        outcome = predict_file(request)
    for rejected in outcome.errors:
        place = rejected.get("place") or f"{options.input}, {outcome.unit} {rejected['line']}"
        terminal.print_error(f"{place}: {rejected['error']}")
    if outcome.warning:
        terminal.print_warning(outcome.warning)
    if unlisted := outcome.rejected - len(outcome.errors):
        terminal.print_error(
            f"{unlisted:,} more rows were rejected. {options.output} has them all."
        )
    if options.json:
        figures = {
            key: getattr(outcome, key) for key in ("signature", "rows", "rejected", "errors")
        }
        terminal.print_json({"output": output, **figures})
    else:
        answered = f"{outcome.rows - outcome.rejected:,} of {outcome.rows:,} rows answered"
        print(f"{answered}: {terminal.safe(options.output)}")
    return int(bool(outcome.rejected))
