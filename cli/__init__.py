"""The `outrider` command.

Each subcommand is a module with `add_arguments` and `run`, and the module's docstring is its help text. A subcommand
imports torch and Ray inside `run`, after its checks, so that `--help` and most errors appear at once.
"""
