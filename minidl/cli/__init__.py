"""The `minidl` command: a thin shell over the Python interface."""

from minidl.cli import data_commands, fit_command, net_commands
from minidl.cli.shell import app, main

__all__ = ["app", "data_commands", "fit_command", "main", "net_commands"]
