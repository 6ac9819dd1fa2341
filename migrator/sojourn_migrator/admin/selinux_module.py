"""Installs and removes the SELinux policy module, which allows what CRIU needs and an unconfined user may lack."""

from importlib import resources

import click

from sojourn_migrator.admin import programs
from sojourn_migrator.admin.installed_files import HostInventory
from sojourn_migrator.linux import selinux

_NAME = "sojourn"
_BUILD_SECONDS = 600.0  # semodule builds the whole policy again.


def install(inventory: HostInventory) -> None:
    source = resources.files("sojourn") / "units" / f"{_NAME}.cil"
    if not selinux.is_enabled() or (inventory.added.selinux_module == source.read_text() and _is_installed()):
        return
    click.echo(f"Installing the SELinux policy module {_NAME}.")
    inventory.record(selinux_module="incomplete")
    programs.run("semodule", "--install", str(source), seconds=_BUILD_SECONDS)
    inventory.record(selinux_module=source.read_text())


def remove(inventory: HostInventory) -> None:
    if inventory.added.selinux_module and selinux.is_enabled() and _is_installed():
        programs.run("semodule", "--remove", _NAME, seconds=_BUILD_SECONDS)


def _is_installed() -> bool:
    return _NAME in programs.run("semodule", "--list-modules").split()
