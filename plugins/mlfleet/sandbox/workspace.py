"""The sandbox and a live Airflow around the ``dags/`` and ``include/`` of a folder, for the command line."""

from __future__ import annotations

import fcntl
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

from mlfleet import project
from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.sandbox import shared_tables
from mlfleet.sandbox.airflow_home import AirflowHome, store_connections
from mlfleet.sandbox.airflow_main import collect_garbage_rarely
from mlfleet.sandbox.environment import offline
from mlfleet.sandbox.live import LiveAirflow

if TYPE_CHECKING:
    from mlfleet.sandbox.elastic_slurm import ElasticSlurm
    from mlfleet.sandbox.world import Sandbox

_FERNET_KEY = "AIRFLOW__CORE__FERNET_KEY"
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
#: A shell may hold these, and they would lead a command past the sandbox's settings.
_ALWAYS_UNSET = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN", "AIRFLOW_CONFIG", "MLFLEET_AIRFLOW_TOKEN")


class Workspace:
    """``with`` ends every process on the way out, also on Ctrl-C, SIGTERM and a closed terminal.

    It takes over this process's environment and signals. Its state is under ``.sandbox/<name>/`` and starts
    empty, since the stand-ins forget everything when they stop. A folder with no project gets the shipped one.
    """

    sandbox: Sandbox

    def __init__(self, root: Path, name: str) -> None:
        has_project = all((root / folder).is_dir() for folder in project.FOLDERS)
        has_project |= (root / "include" / project.MATRIX_FILE).is_file()
        self.dags, self.include = (
            (root.absolute() if has_project else project.shipped()) / name for name in project.FOLDERS
        )
        self.folder = project.state_folder(root) / name
        self._ambient = dict(os.environ)
        self._stack = ExitStack()
        self._more_connections: dict[str, dict[str, Any]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(_exit_on_signals())
            stack.enter_context(self._emptied())
            if not self.dags.is_dir():
                self.use_dags([project.SUITE_DAG])
            # Importing Airflow here must neither read nor write the user's own installation.
            os.environ.clear()
            os.environ.update(offline(self._ambient))
            os.environ["AIRFLOW_HOME"] = str(self.folder / "launcher")
            os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "WARNING"
            os.environ["AIRFLOW__MLFLEET__INCLUDE_FOLDER"] = str(self.include)
            collect_garbage_rarely()
            sys.dont_write_bytecode = False  # As for its children: the next start is then seconds shorter.
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _ignore_signals()
        self._stack.close()
        if isinstance(error, RuntimeError | TimeoutError):  # Airflow or Slurm itself has failed: say so plainly.
            raise FleetError(str(error)) from error

    def use_dags(self, needed: Collection[str], *, without: Collection[str] = ()) -> None:
        """Give Airflow a copy of the project's DAG files, less some, with each needed one that it lacks as shipped."""
        copy = Path(tempfile.mkdtemp(prefix="dags-", dir=self.folder))
        for name in needed:
            shutil.copy(project.shipped() / "dags" / name, copy)
        if self.dags.is_dir():
            shutil.copytree(self.dags, copy, ignore=shutil.ignore_patterns("__pycache__", *without), dirs_exist_ok=True)
        self.dags = copy

    def start_sandbox(self, *, fleets: bool) -> Sandbox:
        from mlfleet.sandbox.world import Sandbox

        self.sandbox = self._stack.enter_context(Sandbox(self.include, fleets=fleets))
        return self.sandbox

    def start_slurm(self) -> ElasticSlurm:
        """Start a real Slurm with two nodes, in place of the stand-in."""
        from mlfleet.sandbox.elastic_slurm import ElasticSlurm

        slurm = self._stack.enter_context(ElasticSlurm({"cpu": "us-central1-a"}, idle_seconds=10))
        self._more_connections = slurm.connections()
        return slurm

    def start_airflow(
        self, settings: Mapping[str, str], *, port: int | None = None, editable: bool = False
    ) -> LiveAirflow:
        """With ``editable`` its connections are in its database, since variables would hide what a user saves there."""
        connections = self.sandbox.connections() | self._more_connections
        airflow = LiveAirflow(self._home("airflow", settings, {} if editable else connections, port))
        # Nothing outlives the sandbox, so there is nothing to shut down gracefully for.
        self._stack.callback(airflow.stop, grace=0)
        airflow.home.migrate()
        if editable:
            store_connections(connections, airflow.home.env)
            shared_tables.copy_database(airflow.home.folder, self.folder / "commands")
        airflow.start()
        return airflow

    def write_env_file(self, path: Path, live: AirflowHome, more: Mapping[str, str]) -> None:
        """Write what a shell must source to run Airflow's test commands against the sandbox. Removed on exit."""
        # With a database of their own: the live scheduler would take up a test command's run and start it again.
        home = self._home("commands", {_FERNET_KEY: live.env[_FERNET_KEY]}, {}, None)
        wanted = home.env | self.sandbox.environment() | dict(more)
        wanted["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = f"sqlite:///{home.folder / 'airflow.db'}"
        ours = wanted.keys() - offline(self._ambient).keys() | offline({}).keys()
        foreign = sorted(filter(str.isidentifier, {*self._ambient, *_ALWAYS_UNSET} - wanted.keys()))
        lines = [
            "# Points this shell at the sandbox, for as long as 'mlfleet up' runs.",
            f"unset {' '.join(foreign)}",
            f'export PATH={shlex.quote(wanted["PATH"].split(os.pathsep)[0])}:"$PATH"',
            *(f"export {name}={shlex.quote(wanted[name])}" for name in sorted(ours - {"PATH"})),
        ]
        self._stack.callback(path.unlink, missing_ok=True)
        path.touch(mode=0o600)
        path.write_text("\n".join(lines) + "\n")

    def _home(
        self, name: str, settings: Mapping[str, str], connections: Mapping[str, Mapping[str, Any]], port: int | None
    ) -> AirflowHome:
        env = {"AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "10", **settings}
        # Airflow would look beside its DAGs, which may be a copy.
        env["AIRFLOW__MLFLEET__INCLUDE_FOLDER"] = str(self.include)
        return AirflowHome(self.folder / name, self.dags, connections, env=env, port=port)

    @contextmanager
    def _emptied(self) -> Iterator[None]:
        with self.folder.with_suffix(".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise WrongRequest(
                    f"Another 'mlfleet {self.folder.name}' is using {self.folder}; end it first"
                ) from None
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(mode=0o700)
            yield


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    def leave(number: int, _: FrameType | None) -> None:
        _ignore_signals()
        raise SystemExit(128 + number)

    before = {number: signal.getsignal(number) for number in _ENDING_SIGNALS}
    for number in _ENDING_SIGNALS:
        if not (number is signal.SIGHUP and before[number] is signal.SIG_IGN):  # nohup
            signal.signal(number, leave)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _ignore_signals() -> None:
    # A second Ctrl-C would cut the clean-up short and leave processes behind.
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
