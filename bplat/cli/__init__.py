"""The `bplat` command. Each subcommand imports what it needs only when it runs, so `--help` answers at once."""

import io
import os
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from bplat import __version__
from bplat.cli import bench, classify, data, evaluate, explain, export, importing, serve, train
from bplat.errors import BplatError
from bplat.progress import printable

EXTRA_OF = {
    **dict.fromkeys(["torch", "torchvision", "timm", "safetensors", "pyarrow", "onnxscript"], "train"),
    **dict.fromkeys(["matplotlib", "huggingface_hub"], "train"),
    **dict.fromkeys(["grpc", "open_inference"], "grpc"),
    "openvino": "openvino",
    "ray": "ray",
    "transformers": "transformers",
}
INSTALL_LINE = re.compile(r"run pip install '\.\[([a-z-]+)\]'")  # as every error about a missing extra has it


class _PlainSwitches:
    def get_params(self, ctx: Any) -> list[Any]:
        """Typer's help would show a switch as `--json <bool>`, though it takes no value."""
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class Command(_PlainSwitches, TyperCommand): ...


class Group(_PlainSwitches, TyperGroup): ...


app = typer.Typer(cls=Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=Command, context_settings={"auto_envvar_prefix": "BPLAT"})(serve.serve)
app.command(cls=Command)(classify.classify)
app.command(cls=Command)(data.data)
app.command(cls=Command)(data.audit)
app.command(cls=Command)(train.train)
app.command("import", cls=Command)(importing.import_)
app.command("eval", cls=Command)(evaluate.evaluate)
app.command(cls=Command)(export.export)
app.command(cls=Command)(export.engine)
app.command(cls=Command)(export.parity)
app.command(cls=Command)(explain.explain)
app.command(cls=Command)(bench.bench)


def _version(asked: bool) -> None:
    if asked:
        print(f"bplat {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train BPLAT on your images, export it with static shapes, prove parity, and serve it."""


def main() -> None:
    _guarded(app)


def run_script(command: Callable[..., None]) -> None:
    """Run one command as a program of its own."""
    script = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    script.command(cls=Command)(command)
    _guarded(script)


def _guarded(program: typer.Typer) -> None:
    """A user's mistake ends in one line, never in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label need not fit the terminal's encoding
    # PyTorch's idle threads spin for milliseconds. If another program leaves two of them on one core, each operator
    # then takes that long. OpenMP reads this as torch is imported.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        program()
    except BplatError as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRA_OF:
            raise
        _fail(f"this needs {package}: in bplat's checkout, run pip install '.[{EXTRA_OF[package]}]'")
    except OSError as error:
        _fail(f"{error.strerror}: {os.fsdecode(error.filename)}" if error.filename else str(error))


def _fail(message: str) -> None:
    """Under `./run`, a command that lacks an extra is started again with it, unless it has been installed already."""
    script, lacking = os.environ.get("BPLAT_RUN_SCRIPT"), INSTALL_LINE.search(message)
    if script and lacking and lacking[1] not in os.environ["BPLAT_RUN_EXTRAS"].split(","):
        os.execv(script, [script, "--with", lacking[1], *sys.argv[1:]])
    sys.exit("error: " + "\n".join(printable(line) for line in message.splitlines()))
