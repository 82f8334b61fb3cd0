"""Builds the options of `serve` and `cluster`, and their environment variables, from the fields of `Settings`."""

import os
from collections.abc import Callable
from typing import Literal, get_args, get_origin

import click

from alexserve.app.settings import Settings

Command = Callable[..., None]


class _CommaSeparatedEnvvar(click.types.StringParamType):
    envvar_list_splitter = ","

    def split_envvar_value(self, rv: str) -> list[str]:
        return [part.strip() for part in super().split_envvar_value(rv) if part.strip()]


class _Option(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = os.environ.get(str(self.envvar))
        if self.name == "port" and value and value.startswith(("tcp://", "udp://", "sctp://")):
            return None  # Kubernetes sets this for a Service named alexserve. It is the Service's port, not ours.
        if self.name == "api_key":
            return value  # click takes an empty variable as unset, which would serve with no key
        return value or None


model_argument = click.argument(
    "models", metavar="[[NAME=]MODEL]...", nargs=-1, type=_CommaSeparatedEnvvar(), envvar="ALEXSERVE_MODEL"
)


def _apply_negative_envvar(context: click.Context, switch: click.Parameter, value: bool) -> bool:
    """ALEXSERVE_NO_UNCERTAINTY=1 is the variable for --no-uncertainty."""
    if context.get_parameter_source(str(switch.name)) is click.core.ParameterSource.COMMANDLINE:
        return value
    return value and not click.BOOL(os.environ.get(f"ALEXSERVE_NO_{switch.name}".upper()) or "0", switch, context)


def settings_options(settings: type[Settings]) -> Callable[[Command], Command]:
    """Add an option for each field. Values stay strings, which `settings` converts and validates."""
    return lambda command: _with_options(settings, command)


def _with_options(settings: type[Settings], command: Command) -> Command:
    for name, field in reversed(settings.model_fields.items()):
        flag, kind = f"--{name.replace('_', '-')}", get_origin(field.annotation)
        is_switch = field.annotation is bool
        command = click.option(
            f"{flag}/--no-{flag[2:]}" if is_switch else flag,
            cls=_Option,
            type=bool if is_switch else _CommaSeparatedEnvvar(),
            metavar="|".join(map(str, get_args(field.annotation))) if kind is Literal else field.title,
            multiple=kind is tuple,
            default=field.default,
            envvar=f"ALEXSERVE_{name.upper()}",
            callback=_apply_negative_envvar if is_switch else None,
            show_envvar=True,
            help=field.description,
        )(command)
    return command
