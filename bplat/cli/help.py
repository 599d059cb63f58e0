"""Typer's help shows a switch as `--json <bool>`, though it takes no value. These classes leave that out."""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_switch_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_switch_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


def _hide_switch_types(parameters: list[Any]) -> None:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
