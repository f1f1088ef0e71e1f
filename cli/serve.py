"""Serve OpenAI's and Anthropic's APIs on Ray Serve."""

import argparse

from ..core.errors import ConfigError
from ..core.service_options import ServeCommandOptions
from .flags import add_option_flags, given_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="a hub name or a folder; the same as --model")
    add_option_flags(parser, ServeCommandOptions)


def run(args: argparse.Namespace) -> int:
    if args.model_tag is not None and vars(args).setdefault("model", args.model_tag) != args.model_tag:
        raise ConfigError(f"two models are named: {args.model_tag} and {args.model}")
    options = ServeCommandOptions(**given_options(args, ServeCommandOptions))
    from ..deploy.launch import run_server

    run_server(options)
    return 0
