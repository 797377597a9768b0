"""The commands `doctor`, `plugin-path` and `install-plugin`."""

from typing import Annotated

from typer import Argument, Exit

import nccl_prof
from nccl_prof.commands.options import Format, FormatOption, show


def doctor(format: FormatOption = Format.TABLE) -> None:
    """Check the plugin, the settings, NCCL and the disk. Exits 1 on a problem."""
    from nccl_prof.launch.doctor import Status
    from nccl_prof.reporters.checks import show_checkup

    checkup = nccl_prof.doctor()
    show(checkup, format, lambda terminal: show_checkup(terminal, checkup))
    raise Exit(1 if any(check.status is Status.PROBLEM for check in checkup.checks) else 0)


def plugin_path(format: FormatOption = Format.TABLE) -> None:
    """Print the plugin's path, for NCCL_PROFILER_PLUGIN."""
    path = nccl_prof.plugin_path()
    show({"path": path}, format, lambda _: print(path))


def install_plugin(
    folder: Annotated[str, Argument(metavar="FOLDER", help="Where to put the plugin.")],
    format: FormatOption = Format.TABLE,
) -> None:
    """Copy the plugin to a fixed path, as for containers, and print that path."""
    path = nccl_prof.install_plugin(folder)
    show({"path": path}, format, lambda _: print(path))
