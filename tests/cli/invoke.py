"""The command, run in this process."""

import json

from typer.testing import CliRunner

from flashmem_tvm.cli import app


def printed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def flashmem(*arguments):
    """What the command prints with --json."""
    return json.loads(printed(*arguments, "--json"))
