"""The `qrgame` command. Commands import the library when they run, so that help is instant."""

from typing import Any

import click

from qrgame.cli.learn import learn
from qrgame.errors import QrgameError


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except QrgameError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="qrgame")
def main() -> None:
    """Find a leader's best rewards when followers choose, noisily, among sets of sites."""


main.add_command(learn)
