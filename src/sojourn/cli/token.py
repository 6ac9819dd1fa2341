"""`sojourn token`, which creates and revokes the tokens with which hosts join."""

import time

import click
import zmq

from sojourn.cli.console import json_option, print_json
from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership import addresses, tokens
from sojourn.membership.members import LOOPBACK
from sojourn.messages import commands
from sojourn.model import limits
from sojourn.model.record import Record
from sojourn.text import parse_duration

DEFAULT_SECONDS = 3600.0


class IssuedToken(Record, frozen=True):
    """A new join token with its details, as `sojourn token --json` prints it."""

    token: str
    balancer: str
    address: str
    expires_at: float

    @property
    def caution(self) -> str:
        if self.address == LOOPBACK:
            problem = f"No other host can join yet: {self.balancer} has no IPv4 address, and {addresses.IPV4_ONLY}"
            return f"{problem} Give it one, and run `sojourn token`."
        until = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.expires_at))
        return (
            f"Until {until}, this token lets any host that reaches {self.balancer} at {self.address} join. "
            "Guard it like root's password."
        )


def _refuse_ipv6(address: str) -> None:
    """Refuse a name that has only an IPv6 address. One that is unknown here may still be known to the new host."""
    try:
        addresses.resolve(address)
    except addresses.OnlyIPv6:
        raise
    except SojournError:
        pass


def issue(seconds: float = DEFAULT_SECONDS, address: str | None = None) -> IssuedToken:
    """Make a token. Only the public half of its key is sent to the balancer."""
    public, secret = (key.decode() for key in zmq.curve_keypair())
    details = Client().call(commands.CreateToken(public, seconds), TASK_SECONDS)
    _refuse_ipv6(address or details.address)
    token = tokens.Token(address or details.address, details.key, secret, int(details.expires_at))
    return IssuedToken(token.text, details.host, token.address, details.expires_at)


@click.command()
@click.option("--valid", default="1h", metavar="DURATION", show_default=True, help="Its lifetime, from 1s to 30d.")
@click.option("--address", metavar="HOST", help="The name or IPv4 address at which new hosts reach the balancer.")
@click.option("--revoke", is_flag=True, help="Withdraw every token instead. Hosts that have joined stay members.")
@json_option
def token(valid: str, address: str | None, revoke: bool, as_json: bool) -> None:
    """Make a token with which other hosts can join. For root, on any member.

    \b
        sojourn token --valid 10m | ssh root@lab-07 /opt/sojourn/bin/sojourn join
    """
    if revoke:
        count = Client().call(commands.RevokeTokens(), TASK_SECONDS)
        print_json({"revoked": count}) if as_json else click.echo(f"Tokens withdrawn: {count}.")
        return
    try:
        seconds = parse_duration(valid)
    except ValueError as error:
        raise SojournError(f"--valid: {error}.", ErrorKind.USAGE) from None
    if not 1 <= seconds <= limits.MAX_TOKEN_SECONDS:
        raise SojournError("--valid must be from 1s to 30d.", ErrorKind.USAGE)
    if address is not None:
        tokens.check_address(address)
    issued = issue(seconds, address)
    if issued.address == LOOPBACK and address is None:
        raise SojournError(issued.caution, ErrorKind.REFUSED)
    if as_json:
        print_json(issued)
    else:
        say(issued.caution)
        click.echo(issued.token)
