"""Compare the fence with plain Dramatiq, Celery, Procrastinate and DBOS. docs/compare.md has the method."""

import argparse
import signal
from importlib import import_module

from . import environment

PARTS = ("faults", "speed")


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("part", nargs="?", choices=PARTS, help="default: both")
    add("--only", default="", metavar="TEXT", help="only the rows or trials whose name has this text")
    add("--rounds", type=int, default=3)
    add("--parallel", type=int, default=20, help="how many fault trials run at once")
    add("--write-docs", action="store_true", help="put the tables into docs/compare.md")
    options = parser.parse_args()
    if min(options.rounds, options.parallel) < 1:
        parser.error("--rounds and --parallel are at least 1")
    if options.only and options.write_docs:
        parser.error("--write-docs needs every row, so it does not go with --only")
    return options


def main():
    options = parse()
    environment.enter()
    from benchmarks.docs import write_section

    # So that the workers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for part in [options.part] if options.part else PARTS:
        text = import_module(f"{__package__}.{part}").measure(options)
        print(f"\n## {part.capitalize()}\n\n{text}\n", flush=True)
        if options.write_docs:
            write_section(environment.ROOT / "docs" / "compare.md", part, text)


if __name__ == "__main__":
    main()
