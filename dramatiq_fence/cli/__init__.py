"""The `dramatiq-fence` command. docs/cli.md describes its JSON and exit codes, which have to last."""

from .commands import main

__all__ = ["main"]
