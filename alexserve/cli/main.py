"""The `alexserve` command."""

import sys
from io import TextIOWrapper

import click

from alexserve.cli.evaluate import evaluate_command
from alexserve.cli.export import export
from alexserve.cli.interrupts import INTERRUPTED
from alexserve.cli.predict import predict
from alexserve.cli.serve import cluster, serve
from alexserve.cli.train import train
from alexserve.console import configure_logging, printable
from alexserve.errors import AlexserveError


@click.group(
    commands=[serve, cluster, predict, evaluate_command, train, export],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(package_name="alexserve")
def commands() -> None:
    """Train an AlexNet, export it to ONNX and serve it.

    A MODEL is `flowers` (built in; knows five flowers), `imagenet` (1000 classes; downloaded on first use),
    `timm:NAME` (another architecture; also downloaded), or a folder that `train` or `export` wrote.
    """


def main() -> None:
    """Run a command, and report any expected error as one line on standard error."""
    configure_logging()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale, every label and file name can be written
    try:
        sys.exit(commands(prog_name="alexserve", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(INTERRUPTED)
    except click.ClickException as error:
        message, status = error.format_message(), error.exit_code
    except (AlexserveError, OSError) as error:
        message, status = str(error), 1
    print(f"alexserve: {printable(message)}", file=sys.stderr)
    sys.exit(status)
