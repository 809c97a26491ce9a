from flowmark.cli.frame import Subparsers


def add_commands(commands: Subparsers) -> None:
    pass
