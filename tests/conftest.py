import atexit
import fcntl
import os
import shutil
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from mlfleet.sandbox.airflow_main import collect_garbage_rarely
from mlfleet.sandbox.environment import connection_variables, offline
from tests.clock import Clock

ROOT = Path(__file__).parent.parent

# Before anything imports Airflow or an SDK.
_home = tempfile.mkdtemp(prefix="mlfleet-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
_environment = offline(os.environ) | {
    "AIRFLOW_HOME": _home,
    "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "dags"),
    "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    "AIRFLOW__MLFLEET__DEPLOYMENT": "tests",
}
os.environ.clear()
os.environ.update(_environment)
sys.dont_write_bytecode = False
collect_garbage_rarely()
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws on the literals of whichever of our modules are loaded, so a test's examples would depend on
# the tests before it. It has no setting for that.
pytest.MonkeyPatch().setattr(providers, "_get_local_constants", lambda: providers._local_constants)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("live") or item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.long)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def warm_aws_sdk():
    from tests.reuse import reuse_aws_set_up

    with pytest.MonkeyPatch.context() as monkeypatch:
        reuse_aws_set_up(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def forget_secrets():
    """Airflow's masker keeps one pattern of every secret seen, which would slow each test more than the last."""
    yield
    if masker := sys.modules.get("airflow.sdk._shared.secrets_masker"):
        masker.reset_secrets_masker()


@pytest.fixture
def clock(monkeypatch):
    """``clock.advance(minutes=10)`` moves the time for every module of mlfleet."""
    return Clock(monkeypatch)


@pytest.fixture
def connect(monkeypatch):
    """Make connections, as a stand-in's ``connections()`` returns them, known to Airflow."""

    def connect(connections):
        for name, value in connection_variables(connections).items():
            monkeypatch.setenv(name, value)

    return connect


@pytest.fixture
def aws(connect):
    from mlfleet.sandbox.aws import AwsStandIn

    with AwsStandIn() as stand_in:
        connect(stand_in.connections())
        yield stand_in


@pytest.fixture
def airflow():
    """Airflow's part played in memory. Ask for it after the stand-ins, so that its tasks end before they do."""
    from mlfleet.sandbox.simulator import Simulator

    with Simulator() as simulator:
        yield simulator


@pytest.fixture(params=[False, True], ids=["on_worker", "deferred"])
def deferrable(request):
    return request.param


@pytest.fixture(scope="session")
def migrated_database(tmp_path_factory):
    from mlfleet.sandbox.airflow_home import AirflowHome

    folder = tmp_path_factory.getbasetemp()
    folder = (folder.parent if os.environ.get("PYTEST_XDIST_WORKER") else folder) / "migrated"
    with locked(folder.with_suffix(".lock")):
        if not (folder / "done").exists():
            AirflowHome(folder, folder / "no-dags", {}).migrate()
            (folder / "done").touch()
    return folder


@pytest.fixture(scope="session")
def airflow_home(tmp_path_factory, migrated_database):
    """Make a migrated ``AirflowHome``, for ``home.cli("tasks", "test", ...)``."""
    from mlfleet.sandbox.airflow_home import AirflowHome

    def make(connections, dags=ROOT / "dags", env=None):
        home = AirflowHome(tmp_path_factory.mktemp("airflow"), dags, connections, env=env)
        for file in migrated_database.glob("airflow.db*"):
            shutil.copy(file, home.folder)
        return home

    return make


@pytest.fixture(scope="session")
def machine_to_myself():
    """Wait until no other test is running a live Airflow: two would starve each other on a small machine."""
    return lambda: locked(Path(tempfile.gettempdir()) / f"mlfleet-live-{os.getuid()}.lock")


@pytest.fixture(scope="session")
def live_airflow(airflow_home, machine_to_myself):
    """``with live_airflow(connections, dags) as live:`` runs a scheduler, a triggerer and an API server."""
    from mlfleet.sandbox.live import LiveAirflow

    @contextmanager
    def run(connections, dags=ROOT / "dags", env=None):
        live = LiveAirflow(airflow_home(connections, dags, env))
        with machine_to_myself():
            try:
                live.start()
                yield live
            finally:
                live.stop(grace=0)

    return run


@contextmanager
def locked(path):
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
