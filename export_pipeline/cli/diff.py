"""`diff A B`: what differs between two models."""

import argparse

from export_pipeline import storage
from export_pipeline.cli import terminal
from export_pipeline.cli.inspect import model_location, refuse_missing
from export_pipeline.config.flags import add_encoding_flag
from export_pipeline.isolation import run_in_child
from export_pipeline.transforms.errors import UsageError
from export_pipeline.transforms.redaction import NOTING_QUOTES, Redaction

HELP = "Show what differs between two models. Exit 0: nothing; 1: something; 2: trouble."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=model_location, help="the old model or checkpoint")
    parser.add_argument("b", metavar="B", type=model_location, help="the new one")
    parser.add_argument("--samples", metavar="FILE", help="also run both models on these rows")
    parser.add_argument("--label", metavar="COLUMN", help="the samples' labels, for accuracy")
    add_encoding_flag(parser)
    parser.add_argument("--report", metavar="FILE.html", help="write a page about the differences")
    parser.add_argument("--force", action="store_true", help="let --report replace any file")
    parser.add_argument("--all", action="store_true", help="list every tensor, however many")


def run(options: argparse.Namespace) -> int:
    from export_pipeline.cli.diff_display import print_difference
    from export_pipeline.report.file import is_page, report_file

    if options.label and not options.samples:
        raise UsageError("--label names a column of the samples. Add --samples=FILE.")
    if (report := report_file(options.report, options.force)) and not is_page(report):
        raise UsageError("`diff` writes its report only in HTML. End the name in .html.")
    refuse_missing(options.a, options.b)
    with terminal.progress("comparing"):
        document, quotes = run_in_child(
            NOTING_QUOTES,
            "export_pipeline.inspection.difference:diff_models",
            *(options.a, options.b, options.samples, options.label, options.encoding),
        )
    if report:
        from export_pipeline.report.page import write_diff_report

        locations = [storage.absolute(at) for at in (options.a, options.b, options.samples) if at]
        redaction = Redaction(locations=locations, has_rows=bool(options.samples))
        write_diff_report(redaction.with_quotes(quotes)(document), report)
    if options.json:
        terminal.print_json(document)
    else:
        print_difference(document, everything=options.all)
    return 0 if document["same"] else 1
