"""The `attnmux` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import attnmux
from attnmux.cli import _bench, _demo, _doctor, _run
from attnmux.cli._common import UsageError

__all__ = ["main"]

_COMMANDS = {"demo": _demo, "doctor": _doctor, "bench": _bench, "run": _run}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A bad argument exits with status 2."""
    # No abbreviations: one that works today would break when an option is added.
    parser = argparse.ArgumentParser(prog="attnmux", description="Try, inspect and time attnmux.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"attnmux {attnmux.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.HELP, description=module.HELP, allow_abbrev=False))
    arguments = parser.parse_args(argv)
    try:
        status = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`; Python's own last flush must not meet it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except UsageError as error:
        parser.exit(2, f"attnmux {arguments.command}: error: {error}\n")
