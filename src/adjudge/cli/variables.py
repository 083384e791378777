"""A variable for each flag of `serve`: `--queue-cap` is ADJUDGE_QUEUE_CAP. A flag wins over its variable."""

import os
import re
from typing import Any

import typer

from adjudge.cli.cluster import RayCommand
from adjudge.errors import SettingError, quote

HELP = "Each flag has a variable, such as ADJUDGE_QUEUE_CAP for --queue-cap. Commas separate a repeated flag's values."

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class ServeCommand(RayCommand):
    """Typer's own variables split at spaces, follow a parameter's name and not its flag's, and add to MODEL."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = self.with_address(args)
        given = self.make_parser(ctx).parse_args(list(args))[0]
        if isinstance(given.get("source"), list | tuple) and given["source"]:
            given["model"] = given["source"]
        self._variables: dict[str, str] = {}  # those that are in force, by their parameter's name
        added = []
        for parameter in self.params:
            if parameter.param_type_name == "option" and parameter.name not in given:
                added += self._words(parameter)
        try:
            return super().parse_args(ctx, added + args)
        except typer.BadParameter as error:
            name = getattr(error.param, "name", None)
            if name not in self._variables:
                raise
            raise SettingError(f"{self._variables[name]}: {error.message}") from None

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except SettingError as error:
            words = re.findall(r"\w+", str(error).replace("-", "_").replace("__", ""))
            named = [variable for name, variable in self._variables.items() if name in words]
            if not named:
                raise
            raise SettingError(f"{error} (set by {', '.join(named)})") from None

    def _words(self, parameter: Any) -> list[str]:
        """Return the arguments that a parameter's variables stand for."""
        words = []
        for flag in (flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("--")):
            variable = f"ADJUDGE_{flag[2:].upper().replace('-', '_')}"
            text = os.environ.get(variable, "")
            # Kubernetes sets ADJUDGE_PORT to the address of a service named adjudge.
            if not text or (flag == "--port" and text.startswith("tcp://")):
                continue
            self._variables[parameter.name] = variable
            if not parameter.is_flag:
                values = filter(None, map(str.strip, text.split(","))) if parameter.multiple else [text]
                words += [f"{flag}={value}" for value in values]
            elif text.lower() in _ON:
                words.append(flag)
            elif text.lower() in _OFF:
                words += (parameter.secondary_opts if flag in parameter.opts else parameter.opts)[:1]
            else:
                raise SettingError(f"{variable} must be 1 or 0, or true or false, not {quote(text)}")
        return words
