"""The `turret` command. Only `export` imports torch."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from turret.checkpoint.places import guarded
from turret.cli.diff import diff
from turret.cli.plot import plot
from turret.cli.show import show
from turret.errors import TurretError
from turret.text import printable


def _export(run: str, folder: str, **options: Any) -> int:
    from turret.exporting.export import export

    print(printable(f"Exported step {export(run, folder, **options)} to {folder}"))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="turret", description="Look into run directories, finished or live.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    showing = commands.add_parser("show", help="where a run stands, or a table that compares several")
    showing.add_argument("runs", metavar="RUN", nargs="+", type=guarded, help="a run_dir: a path or a URL")
    showing.add_argument("-m", "--metrics", nargs="+", metavar="NAME", help="the table's; default: all but the rates")
    showing.set_defaults(command=show)

    plotting = commands.add_parser("plot", help="draw the curves of runs over each other")
    plotting.add_argument("runs", metavar="RUN", nargs="+", type=guarded, help="a run_dir: a path or a URL")
    plotting.add_argument("-o", "--output", default="curves.png", metavar="FILE", help="default: %(default)s")
    plotting.add_argument("-m", "--metrics", nargs="+", metavar="NAME", help="default: all")
    plotting.set_defaults(command=plot)

    diffing = commands.add_parser(
        "diff",
        help="find where two runs part",
        epilog="The exit status is 0 if they are identical, 1 if they differ, and 2 if that cannot be told.",
    )
    diffing.add_argument("runs", metavar="RUN", nargs=2, type=guarded, help="a run_dir: a path or a URL")
    diffing.set_defaults(command=diff)

    exporting = commands.add_parser("export", help="write a run's weights as a folder for from_pretrained")
    exporting.add_argument("run", metavar="RUN", type=guarded, help="a run_dir or a checkpoint: a path or a URL")
    exporting.add_argument("folder", metavar="FOLDER", type=guarded, help="where to write")
    exporting.add_argument("--best", action="store_true", help="the best checkpoint, instead of the newest")
    exporting.add_argument("--ema", action="store_true", help="the weights that an EMA has averaged")
    exporting.add_argument("--part", metavar="NAME", help="a submodule, instead of the whole model")
    exporting.add_argument("--dtype", metavar="NAME", help="such as bfloat16; default: as trained")
    exporting.set_defaults(command=_export)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command line, and return its exit status."""
    options = vars(_parser().parse_args(arguments))
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks
    try:
        status = options.pop("command")(**options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `turret show RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (TurretError, OSError) as error:
        print("turret:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


if __name__ == "__main__":
    sys.exit(main())
