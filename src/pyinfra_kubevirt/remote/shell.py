"""Scripts on the host, as root. They travel on standard input, so no log or `ps` shows them."""

import getpass
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import Any

from gevent.lock import RLock
from pyinfra.api.arguments import CONNECTOR_ARGUMENT_KEYS
from pyinfra.api.command import StringCommand
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host
from pyinfra.connectors.util import make_unix_command_for_host

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.remote import sudo
from pyinfra_kubevirt.remote.lock import HostLock
from pyinfra_kubevirt.remote.ssh import DROPPED, Link, Stream, read_line

_PRELUDE = 'export LC_ALL=C PATH="$PATH:/usr/local/sbin:/usr/sbin:/sbin"; umask 022\n'
_PER_COMMAND = {"_stdin", "_get_pty", "_timeout", "_success_exit_codes", "_chdir"}
_RECONNECT_SECONDS = 120


@dataclass(frozen=True)
class Result:
    ok: bool
    stdout: str
    stderr: str

    @property
    def tail(self) -> str:
        return "\n".join([*self.stdout.splitlines()[-8:], *self.stderr.splitlines()[-12:]])


class ConnectionLost(Refusal):
    @classmethod
    def to(cls, host: Host) -> "ConnectionLost":
        return cls.of(
            "connection-lost",
            f"the SSH connection to {host.name} was lost",
            "Check the host and the network, then run again: the run resumes where it stopped.",
        )


class Shell:
    def __init__(
        self,
        host: Host,
        arguments: Callable[[], dict[str, Any]],
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        sudo.recognise_sudo_rs()
        self.host = host
        self._progress = progress
        self.link = Link(host)
        self._lock = HostLock(self._open)
        self.become_root = True
        self._given_arguments = arguments
        self._has_worked = False
        # Held while the shell is made ready: its first command, its lock, a new connection.
        self._alone = RLock()

    @cached_property
    def user(self) -> str:
        """The name of the login user."""
        if self.link.is_local:
            return "root" if os.geteuid() == 0 else getpass.getuser()
        if self.link.transport is not None and (name := self.link.transport.get_username()):
            return name
        return self.host.run_shell_command(StringCommand("id -un"))[1].stdout

    def run(self, script: str, *, doing: str = "a command", secret: bool = False) -> str:
        """Run under `set -e` and return the output. A failure is refused with its last lines."""
        result = self.attempt(f"set -e\n{script}", secret=secret)
        if not result.ok:
            raise self.failure(doing, result.stderr if secret else result.tail)
        return result.stdout

    def attempt(self, script: str, *, secret: bool = False) -> Result:
        """Run a script and return its result, even if it failed.

        `secret` keeps the script and its output from -vv and -vvv.
        """
        # Until one has worked, commands go singly, so that sudo's password is asked for once.
        with self._alone:
            if not self._has_worked:
                result = self._attempt(script, secret=secret)
                self._has_worked = result.ok
                return result
        return self._attempt(script, secret=secret)

    def _attempt(self, script: str, *, secret: bool) -> Result:
        self.ensure_connected()
        state = self.host.state
        if state.print_input and not secret:
            self.host.log(f">>> {script}")
        with self._naming_drops() as has_dropped:
            try:
                ok, output = self.host.run_shell_command(
                    StringCommand(self._lock.guarding("sh -s")),
                    print_output=state.print_output and not secret,
                    # The braces make sh read all of it first, so half a script never runs.
                    _stdin=f"{_PRELUDE}{{\n{script}\n}} </dev/null\n",
                    **self._arguments(),
                )
            except EOFError:
                raise self.failure(
                    "sudo", "sudo wants a password, and no terminal can ask"
                ) from None
        # Even after a success: sshd may send the exit status before the last of the output.
        if has_dropped():
            raise ConnectionLost.to(self.host)
        return Result(ok, output.stdout, output.stderr)

    def read(self, script: str, *, doing: str, secret: bool = False) -> str:
        """Run a script that changes nothing, so it can be repeated after a dropped connection."""
        try:
            return self.run(script, doing=doing, secret=secret)
        except ConnectionLost:
            return self.run(script, doing=doing, secret=secret)

    def open(self, script: str) -> Stream:
        """Start a script that keeps its input and output. It shows in `ps`: no secrets."""
        self.ensure_connected()
        return self._open(script)

    def _open(self, script: str) -> Stream:
        command = StringCommand(f"{_PRELUDE}echo started\n{script}")
        for is_retry in (False, True):
            with self._naming_drops() as has_dropped:
                wrapped = make_unix_command_for_host(
                    self.host.state, self.host, command, **self._arguments()
                )
                stream = self.link.spawn(wrapped.get_raw_value())
                # sudo may grumble first, about the host's name for one.
                while (line := read_line(stream)) not in ("started", ""):
                    pass
                if line:
                    self._has_worked = True
                    return stream
                stream.close()
            if is_retry or has_dropped():
                break
            # pyinfra asks for a sudo password here, or we learn why there is no root.
            self.run("true", doing="becoming root")
        raise ConnectionLost.to(self.host)

    def send(self, source: Path, destination: str) -> None:
        """Copy a file of any size from the controller. The caller verifies and renames it."""
        stream = self.open(f"cat > {quote(destination)} && echo stored")
        with self._naming_drops():
            try:
                with source.open("rb") as file:
                    while chunk := file.read(1 << 18):
                        stream.sendall(chunk)
                stream.shutdown_write()
                answer = read_line(stream)
            except DROPPED as error:
                answer = str(error)
            finally:
                stream.close()
            if answer != "stored":
                raise self.failure(f"copying {source.name} to {destination}", answer)

    def take_lock(self, log: Callable[[str], None]) -> bool:
        """Take the host's lock, and return whether that meant waiting.

        After a wait, what was read before may no longer hold.
        """
        with self._alone:
            self.ensure_connected()
            with self._naming_drops():
                return self._lock.take(log)

    def ensure_connected(self) -> None:
        """Bring back a dropped connection, and the lock that went with it."""
        deadline = time.monotonic() + _RECONNECT_SECONDS
        with self._alone:
            while not self.link.is_up:
                try:
                    with self.reconnecting():
                        if not self.link.try_connect():
                            raise ConnectionLost.to(self.host)
                except ConnectionLost:
                    if time.monotonic() > deadline:
                        raise
                    self._progress("the SSH connection has dropped, and the host does not answer")
                    time.sleep(1)

    @contextmanager
    def reconnecting(self) -> Iterator[None]:
        """Guard a block that makes a new connection, and take the host's lock again after it.

        Nothing else uses the new connection until it has the lock.
        """
        with self._alone:
            before = self.link.transport
            try:
                yield
                with self._naming_drops():
                    self._lock.retake()
            except BaseException:
                if self.link.transport is not before:
                    self.link.close()
                raise

    def failure(self, doing: str, output: str) -> Refusal:
        if remedy := sudo.remedy_for(output):
            return Refusal.of("no-root", f"{self.user} cannot become root:\n{output}", remedy)
        return Refusal.of(
            "command-failed",
            f"{doing} failed:\n{output}",
            "Fix the cause above and run again: the run resumes where it stopped.",
        )

    @contextmanager
    def _naming_drops(self) -> Iterator[Callable[[], bool]]:
        """Raise `ConnectionLost` for a failure in the block that a dropped connection caused.

        A drop also fails sudo's helper and the lock's script, which must not get the blame.
        """
        has_dropped = self.link.watch()
        try:
            yield has_dropped
        except DROPPED:
            raise ConnectionLost.to(self.host) from None
        except (Refusal, PyinfraError):
            # A write can fail on a dead socket before the transport has had its turn to notice.
            time.sleep(0.1)
            if has_dropped():
                raise ConnectionLost.to(self.host) from None
            raise

    def _arguments(self) -> dict[str, Any]:
        arguments = {
            key: value
            for key, value in self._given_arguments().items()
            if key in CONNECTOR_ARGUMENT_KEYS and key not in _PER_COMMAND
        }
        has_a_way = any(arguments.get(key) for key in ("_sudo", "_doas", "_dzdo", "_su_user"))
        if self.become_root and not has_a_way and self.user != "root":
            arguments["_sudo"] = True
        return arguments
