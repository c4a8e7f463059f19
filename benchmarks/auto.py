"""`auto` on DistilBERT, against a gated `int8` export of the same rows."""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import sentiment
from benchmarks.measuring import folder_bytes, judge


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sentiment.add_options(parser)
    options = parser.parse_args(argv)
    rows, seconds = sentiment.Sentences.read(options.sst2), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = Path(sentiment.export(options.builder, folder / "float32", verify="none")["path"])
        samples = rows.save(folder / "rows.npz")
        for precision, keys in (("int8", {}), ("auto", {"max_error": 0.02})):
            started = time.perf_counter()
            result = sentiment.export(
                source, folder / precision, precision=precision, samples=samples, **keys
            )
            seconds[precision] = time.perf_counter() - started
            size = folder_bytes(Path(result["path"])) / folder_bytes(source)
            print(
                f"{precision}: {seconds[precision]:.0f} s, {size:.3f} of the bytes, error "
                f"{result['gate']['max_error']:.3f}"
            )
    trials = result["plan"]["search"]["trials"]
    print(f"{len(trials)} trials ran {sum(trial['rows'] for trial in trials)} rows in all")
    judge("auto's bytes", size, at_most=0.38)
    judge("auto's time over int8's", seconds["auto"] / seconds["int8"], at_most=3)
    return 0


if __name__ == "__main__":
    sys.exit(main())
