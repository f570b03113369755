"""Help and the version come before anything that is slow to import."""

import subprocess
import sys

import pytest

SLOW = {"numpy", "torch", "xdsl", "rich", "importlib.metadata", "meshloom.core.executable"}


def started(module, *arguments):
    """The command's output, and the modules that it imported."""
    command = [sys.executable, "-P", "-X", "importtime", "-m", module, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout, {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("arguments", [["--help"], ["explain", "-h"]], ids=" ".join)
def test_help_imports_nothing_slow(arguments):
    output, imported = started("meshloom.tools.meshloom", *arguments)
    assert output.startswith("usage: meshloom")
    assert "argparse" in imported and not imported & SLOW


def test_meshloom_opt_answers_without_the_compiler():
    output, imported = started("meshloom.tools.opt", "--help")
    assert "--pass-config" in output and not imported & SLOW
    output, imported = started("meshloom.tools.opt", "--version")
    assert output.startswith("meshloom-opt 0.") and "xdsl" not in imported


def test_a_command_ends_its_process_after_threads_and_exit_handlers():
    code = """
import atexit, threading
from meshloom.tools.command import run_as_process

def main():
    atexit.register(print, "handler")
    threading.Timer(0.05, print, ["thread"]).start()
    return 3

run_as_process(main)
"""
    command = [sys.executable, "-E", "-P", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (3, ["thread", "handler"])
