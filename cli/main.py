"""The entry point. It runs a subcommand, and turns Outrider's errors and signals into a message and an exit status."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from ..core.errors import OutriderError, is_users_error
from ..core.logs import LINE_PREFIX, configure_logging
from ..core.versions import installed_version
from . import bench, doctor, generate, run_batch, serve, train
from .parser import Parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="outrider", description="Speculative LLM inference on Ray.")
    parser.add_argument("--version", action="version", version=f"outrider {installed_version('outrider')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (generate, serve, run_batch, bench, train, doctor):
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    logging.basicConfig(format=f"{LINE_PREFIX}%(message)s")
    stopped_by = signal.SIGINT

    def interrupt(_: int, frame: FrameType | None) -> None:
        """Handles SIGTERM as Ctrl-C. Raising SystemExit would not do, since it loses its status inside Ray."""
        nonlocal stopped_by
        stopped_by = signal.SIGTERM
        # A running event loop installs its own SIGINT handler, which is safe to call at any point.
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    earlier_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        configure_logging()
        args = parser.parse_args(sys.argv[1:] if argv is None else argv)
        status: int = args.run(args)
    except OutriderError as error:
        print(f"outrider: error: {error}", file=sys.stderr)
        return 2 if is_users_error(error) else 1
    except KeyboardInterrupt:
        return 128 + stopped_by
    except BrokenPipeError:  # The program that reads the output, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        signal.signal(signal.SIGTERM, earlier_handler or signal.SIG_DFL)
    return status
