"""Two rules for options that Typer lacks."""

from typing import Any

from typer.core import TyperCommand

from patchcore_cli.errors import PatchcoreError


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = self._spread(args)
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in self.params:
            takes_one = not (option.multiple or getattr(option, "is_flag", False))
            if takes_one and given.count(option) > 1:  # Typer would quietly take the last.
                raise PatchcoreError(f"{option.opts[0]} is given more than once; give it once")
        return super().parse_args(ctx, args)

    def _spread(self, args: list[str]) -> list[str]:
        """`--data a b`, as a shell makes of a wildcard, becomes `--data a --data b`."""
        lists = {name for option in self.params if option.multiple for name in option.opts}
        spread: list[str] = []
        current = None
        for arg in args:
            if arg.startswith("-"):
                current = arg.partition("=")[0]
            elif current in lists and spread[-1] != current:
                spread.append(current)
            spread.append(arg)
        return spread
