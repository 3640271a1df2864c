"""Commands that raise their errors, where `main` would print them."""

from torchtitan_packing.cli import export as export_command
from torchtitan_packing.cli.arguments import parser_of
from torchtitan_packing.config.parse import parse_command_config


def export(words):
    options, flags = parser_of("export").parse_known_args(words)
    return export_command.main(options, parse_command_config(flags))
