"""The options of `alexserve serve` and `cluster`, made from the fields of `Settings`. Each is also a variable."""

import os
from collections.abc import Callable
from functools import partial
from typing import Literal, get_args, get_origin

import click

from alexserve.app.settings import Settings

Command = Callable[..., None]


class _CommaSeparatedInVariables(click.types.StringParamType):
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
    "models", metavar="[MODEL]...", nargs=-1, type=_CommaSeparatedInVariables(), envvar="ALEXSERVE_MODEL"
)


def _heed_negative_variable(context: click.Context, switch: click.Parameter, value: bool) -> bool:
    """ALEXSERVE_NO_UNCERTAINTY=1 is the variable for --no-uncertainty."""
    if context.get_parameter_source(str(switch.name)) is click.core.ParameterSource.COMMANDLINE:
        return value
    return value and not click.BOOL(os.environ.get(f"ALEXSERVE_NO_{switch.name}".upper()) or "0", switch, context)


def settings_options(settings: type[Settings]) -> Callable[[Command], Command]:
    """Values stay text here, for `settings` to convert and check."""
    return partial(_with_options, settings)


def _with_options(settings: type[Settings], command: Command) -> Command:
    for name, field in reversed(settings.model_fields.items()):
        flag, kind = f"--{name.replace('_', '-')}", get_origin(field.annotation)
        is_switch = field.annotation is bool
        command = click.option(
            f"{flag}/--no-{flag[2:]}" if is_switch else flag,
            cls=_Option,
            type=bool if is_switch else _CommaSeparatedInVariables(),
            metavar="|".join(get_args(field.annotation)) if kind is Literal else field.title,
            multiple=kind is tuple,
            default=field.default,
            envvar=f"ALEXSERVE_{name.upper()}",
            callback=_heed_negative_variable if is_switch else None,
            show_envvar=True,
            help=field.description,
        )(command)
    return command
