"""A command that refuses two values for one flag, where the parser would keep the last."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from dlrm.errors import DlrmError


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A copy in which every option repeats shows all the values that were given.
        repeating = copy.copy(self)
        repeating.params = [copy.copy(parameter) for parameter in self.params]
        single = [
            option
            for option in repeating.params
            if isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
        ]
        for option in single:
            option.multiple = True
        given, _, _ = repeating.make_parser(ctx).parse_args(list(args))
        for option in single:
            if len(values := list(dict.fromkeys(given.get(option.name or "") or ()))) > 1:
                raise DlrmError(
                    f"{option.opts[0]} takes one value, but was given {' and '.join(values)}"
                )
        return super().parse_args(ctx, args)
