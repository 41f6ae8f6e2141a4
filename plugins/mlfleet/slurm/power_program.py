#!/usr/bin/env python3
"""Slurm's ResumeProgram, SuspendProgram and ResumeFailProgram: each hands its nodes to a DAG in Airflow.

Copy this one file to the controller, which needs only Python 3.6, and link it as mlfleet-resume,
mlfleet-suspend and mlfleet-resume-fail. Its settings are in mlfleet.conf, beside slurm.conf.

    mlfleet-resume HOSTLIST    start the resume DAG; if that cannot be done, fail the nodes with the reason
    mlfleet-suspend HOSTLIST   start the suspend DAG
    mlfleet-resume --check     test the login, both DAGs and the controller's settings, and change nothing
"""

# The controller's Python may be old.
# ruff: noqa: UP006, UP017, UP035, UP045

import configparser
import contextlib
import http.client
import json
import logging
import os
import random
import re
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
import uuid
from datetime import datetime, timezone
from typing import Any, Callable, Dict, Iterable, List, Optional, Tuple
from urllib.parse import quote, urlsplit

DEFAULTS = {
    "url": "",
    "username": "",
    "password": "",
    "token_file": "",
    "ca_file": "",
    "timeout": "30",
    "resume_dag": "slurm_resume",
    "suspend_dag": "slurm_suspend",
    "bin_dir": "",
    "log_file": "mlfleet-power.log",
}
# Slurm gives its power programs no PATH.
SLURM_PATH = "/usr/local/bin:/usr/bin:/bin:/opt/slurm/bin"
REQUEST_SECONDS = 15
TELL_JOBS_SECONDS = 10
MAX_FILE_BYTES = 64 * 1024
PROGRAMS = {"ResumeProgram": "resume", "SuspendProgram": "suspend", "ResumeFailProgram": "resume-fail"}
#: Cluster Toolkit sets these, and its VMs cannot join without them.
JOINING_PARAMETERS = ("enable_configless", "cloud_dns")

log = logging.getLogger("mlfleet")


class GiveUp(Exception):
    """Airflow will not take the nodes. The text reaches Slurm's users, so it holds no secret."""


class Away(GiveUp):
    """Airflow did not answer, and may yet."""


class ProgramSettings:
    def __init__(self) -> None:
        folder = os.path.dirname(os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf")
        self.path = os.environ.get("MLFLEET_POWER_CONF") or os.path.join(folder, "mlfleet.conf")
        self.values = dict(DEFAULTS)
        self.params: Dict[str, Dict[str, Any]] = {"resume": {}, "suspend": {}}

    def load(self) -> None:
        parser = configparser.ConfigParser(interpolation=None, default_section="\0")
        try:
            # Indented lines would otherwise continue the value above.
            parser.read_string("\n".join(line.strip() for line in read_text(self.path).splitlines()))
        except configparser.Error as error:
            # The error's own text quotes the line, which may be the password.
            line = getattr(error, "lineno", None) or getattr(error, "errors", [[1]])[0][0]
            raise GiveUp(f"{self.path}, line {line}: write each 'key = value' once, under [airflow]") from None
        for section in parser.sections():
            pairs = {key: text if key == "password" else bare(text) for key, text in parser.items(section)}
            if section in self.params:
                self.params[section] = {key: json_or_text(text) for key, text in pairs.items()}
            elif section == "airflow":
                self.values.update((key, text) for key, text in pairs.items() if text)
            else:
                raise GiveUp(f"{self.path}: unknown section [{section[:40]}]; use [airflow], [resume] or [suspend]")
        self._check()

    def _check(self) -> None:
        for key in self.values.keys() - DEFAULTS.keys():
            raise GiveUp(f"{self.path}: unknown key {key[:40]!r}; the keys are {', '.join(DEFAULTS)}")
        if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[\w./~-]*)?", self["url"], re.ASCII):
            raise GiveUp(f"{self.path}: url: give Airflow's address, such as https://airflow.example.com")
        if not (self["token_file"] or (self["username"] and self["password"])):
            raise GiveUp(f"{self.path}: give username and password, or token_file")
        if not re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", self["timeout"]) or not float(self["timeout"]):
            raise GiveUp(f"{self.path}: timeout: give a positive number of seconds")

    def __getitem__(self, key: str) -> str:
        return self.values[key]


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise GiveUp(f"{path} is larger than {MAX_FILE_BYTES} bytes")
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise GiveUp(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise GiveUp(f"cannot read {path}: save it as UTF-8") from None


def bare(text: str) -> str:
    """Drop a value's quotes and the comment after it."""
    quoted = re.fullmatch(r"""(["'])(.*?)\1\s*([#;].*)?""", text)
    return quoted.group(2) if quoted else re.split(r"(?:^|\s)[#;]", text)[0].strip()


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


class Airflow:
    def __init__(self, settings: ProgramSettings) -> None:
        self.settings = settings
        self.url = urlsplit(settings["url"])
        self.token = ""
        self.give_up_at = time.monotonic() + float(settings["timeout"])

    def start(self, dag_id: str, run_id: str, conf: Dict[str, Any]) -> None:
        body = {"dag_run_id": run_id, "logical_date": None, "conf": conf}
        # 409 says that an earlier send of ours arrived, since no one else has this run id.
        self.patiently(lambda: self._api("POST", dag_id, "/dagRuns", body, also_good=409))

    def check(self, dag_id: str) -> None:
        """Airflow accepts a run of a paused DAG, and leaves it queued."""
        dag = self.patiently(lambda: self._api("GET", dag_id))
        if dag.get("is_paused"):
            raise GiveUp(f"the DAG {dag_id} is paused in Airflow")
        if dag.get("is_stale") or dag.get("has_import_errors"):
            raise GiveUp(f"Airflow cannot load the DAG {dag_id}")

    def patiently(self, call: Callable[[], Dict[str, Any]]) -> Dict[str, Any]:
        pause, cause = 0.25, "no reply"
        while time.monotonic() < self.give_up_at:
            try:
                return within(min(self.give_up_at - time.monotonic(), REQUEST_SECONDS), call)
            except Away as error:
                cause = str(error)
                log.warning("Airflow is away: %s", cause)
            time.sleep(max(min(random.uniform(pause / 2, pause), self.give_up_at - time.monotonic()), 0))
            pause = min(2 * pause, 4)
        raise GiveUp(f"Airflow could not be reached in {self.settings['timeout']} s ({cause})")

    def _api(self, method: str, dag_id: str, path: str = "", body: Any = None, also_good: int = 200) -> Dict[str, Any]:
        self.token = self.token or self._log_in()
        status, reply = self._send(method, f"/api/v2/dags/{quote(dag_id, safe='')}{path}", body)
        if status in (401, 403):
            raise GiveUp(f"Airflow does not let this user read and trigger the DAG {dag_id} (HTTP {status})")
        if status == 404:
            raise GiveUp(f"Airflow has no DAG {dag_id}")
        if status not in (200, also_good):
            raise GiveUp(f"Airflow refused the DAG {dag_id} (HTTP {status}): {str(reply.get('detail', ''))[:300]}")
        return reply

    def _log_in(self) -> str:
        if self.settings["token_file"]:
            token = read_text(self.settings["token_file"]).strip()
            if not re.fullmatch(r"[!-~]+", token):
                raise GiveUp(f"{self.settings['token_file']} must hold a token and nothing else")
            return token
        status, reply = self._send("POST", "/auth/token", {key: self.settings[key] for key in ("username", "password")})
        if "access_token" not in reply:
            raise GiveUp(f"Airflow refused the login (HTTP {status}); check url, username and password")
        return str(reply["access_token"])

    def _send(self, method: str, path: str, body: Any) -> Tuple[int, Dict[str, Any]]:
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        try:
            with contextlib.closing(self._connection()) as connection:
                connection.request(method, self.url.path.rstrip("/") + path, body and json.dumps(body), headers)
                response = connection.getresponse()
                status, reply = response.status, json_or_text(response.read().decode(errors="replace"))
        except (OSError, http.client.HTTPException, ssl.CertificateError) as error:
            if isinstance(error, ssl.CertificateError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise GiveUp("Airflow's certificate is not trusted; set ca_file") from None
            raise Away(type(error).__name__) from None
        if status >= 500 or status in (408, 429):
            raise Away(f"HTTP {status}")
        if status < 400 and not isinstance(reply, dict):
            raise GiveUp(f"the url does not lead to Airflow's API (HTTP {status})")
        return status, reply if isinstance(reply, dict) else {}

    def _connection(self) -> http.client.HTTPConnection:
        if self.url.scheme == "http":
            return http.client.HTTPConnection(self.url.netloc, timeout=REQUEST_SECONDS)
        try:
            context = ssl.create_default_context(cafile=self.settings["ca_file"] or None)
        except OSError:
            raise GiveUp(f"cannot load the ca_file {self.settings['ca_file']}") from None
        return http.client.HTTPSConnection(self.url.netloc, timeout=REQUEST_SECONDS, context=context)


def within(seconds: float, call: Callable[[], Dict[str, Any]]) -> Dict[str, Any]:
    """A socket's timeout bounds neither a name look-up nor a reply that trickles in."""
    outcome: List[Any] = []

    def run() -> None:
        try:
            outcome.append(call())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    result = outcome[0] if outcome else Away("no reply")
    if isinstance(result, Exception):
        raise result
    return dict(result)


def read_resume_file() -> Optional[Dict[str, Any]]:
    if "SLURM_RESUME_FILE" not in os.environ:
        return None
    try:
        with open(os.environ["SLURM_RESUME_FILE"], "rb") as file:
            data = json.loads(file.read().rstrip(b"\0").decode(errors="replace"))
    except (OSError, ValueError):
        return None
    return data if isinstance(data, dict) else None


def slurm(settings: ProgramSettings, program: str, *arguments: str) -> Optional[str]:
    """Run one of Slurm's commands. Returns its output, or None if it failed."""
    command = [shutil.which(program, path=settings["bin_dir"] or SLURM_PATH) or program, *arguments]
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, timeout=20).decode(errors="replace")
    except (OSError, subprocess.SubprocessError) as error:
        log.error("%s failed: %s", " ".join(command)[:300], getattr(error, "output", None) or error)
        return None


def fail_nodes(settings: ProgramSettings, nodes: str, cause: str) -> None:
    """Requeue the jobs now, with the cause, rather than after ResumeTimeout with none."""
    reason = "mlfleet: " + " ".join(re.sub(r"[^ -~]", " ", cause).split())[:500]
    # A run that we could not confirm may have started all the same, and a node that is up must stay up.
    booting = slurm(settings, "sinfo", "-ah", "--states=POWERING_UP", f"--nodes={nodes}", "--format=%N")
    if booting is not None:
        nodes = ",".join(booting.split())
    if not nodes:
        return
    waiting = slurm(settings, "squeue", "-ah", "--states=CONFIGURING", f"--nodelist={nodes}", "--format=%A") or ""
    stop_at = time.monotonic() + TELL_JOBS_SECONDS
    for job_id in re.findall(r"^[0-9]+$", waiting, re.MULTILINE):
        if time.monotonic() < stop_at:
            slurm(settings, "scontrol", "update", f"jobid={job_id}", f"admincomment={reason}")
            slurm(settings, "scontrol", "notify", job_id, reason)
    slurm(settings, "scontrol", "update", f"nodename={nodes}", "state=down", f'reason="{reason}"')
    # Without this second step the nodes would stay down until someone resumed them.
    slurm(settings, "scontrol", "update", f"nodename={nodes}", "state=power_down")


def hand_over(settings: ProgramSettings, role: str, conf: Dict[str, Any]) -> None:
    airflow, dag_id = Airflow(settings), settings[f"{role}_dag"]
    run_id = f"slurm__{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime())}_{uuid.uuid4().hex[:12]}"
    if role == "resume":
        airflow.check(dag_id)
    airflow.start(dag_id, run_id, {**settings.params[role], **conf})
    log.info("Triggered %s of %s for %s", run_id, dag_id, conf["nodes"])
    if role == "suspend":
        # Check for a paused DAG only after the trigger: that run deletes the VMs once the DAG is unpaused.
        airflow.check(dag_id)


def role_of(program: str) -> str:
    name = os.path.basename(program).lower()
    return "suspend" if "suspend" in name or "fail" in name else "resume" if "resume" in name else ""


def wrong_settings(effective: Dict[str, str], needed: Iterable[str]) -> List[str]:
    """Say what is wrong with what ``scontrol show config`` shows. ``needed`` are more SlurmctldParameters."""
    problems = []
    for key, name in PROGRAMS.items():
        path = effective.get(key, "(null)")
        ours = "mlfleet" in os.path.basename(path) or os.path.realpath(path) == os.path.realpath(__file__)
        if not ours or role_of(path) != role_of(name):
            problems.append(
                f"{key} is {path}; set it to mlfleet-{name}, below any include line, since the last one counts"
            )
    present = effective.get("SlurmctldParameters", "").lower().split(",")
    lost = [each for each in needed if each not in present]
    if lost:
        problems.append(
            f"SlurmctldParameters lacks {' and '.join(lost)}, so no new VM can join; a later line replaces "
            "an earlier one whole, so keep only one"
        )
    if "idle_on_node_suspend" not in present:
        problems.append("SlurmctldParameters lacks idle_on_node_suspend, so failed nodes never return; add it")
    if effective.get("SLURM_VERSION", "") < "23.02" and "cloud" not in effective.get("PrivateData", ""):
        problems.append("PrivateData lacks cloud, so this release hides the nodes that are powered down; add it")
    return problems


def written_settings(path: str, depth: int = 0) -> str:
    """Return slurm.conf and the files that it includes, in lower case and without comments."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            text = re.sub(r"#.*", "", file.read())
    except OSError:
        return ""
    names = re.findall(r"(?im)^\s*include\s+(\S+)", text) if depth < 8 else []
    return text.lower() + "".join(written_settings(os.path.join(os.path.dirname(path), n), depth + 1) for n in names)


def check_controller(settings: ProgramSettings) -> None:
    shown = slurm(settings, "scontrol", "show", "config")
    if shown is None:
        raise GiveUp("the controller does not answer; start slurmctld, or set SLURM_CONF")
    effective = dict(re.findall(r"(?m)^(\w+) += (.*)", shown))
    written = written_settings(effective.get("SLURM_CONF", ""))
    problems = wrong_settings(effective, [each for each in JOINING_PARAMETERS if each in written])
    for key in PROGRAMS:
        if "mlfleet" in effective.get(key, "") and not os.access(effective[key], os.X_OK):
            problems.append(f"{key} is {effective[key]}, which this user cannot run")
    if problems:
        raise GiveUp("\n".join(problems) + "\nThese are the settings in force: after an edit, run scontrol reconfigure")


def check(settings: ProgramSettings) -> int:
    try:
        settings.load()
        airflow = Airflow(settings)
        for role in ("resume", "suspend"):
            airflow.check(settings[f"{role}_dag"])
        if slurm(settings, "scontrol", "--version") is None:
            raise GiveUp(f"{settings.path}: bin_dir: give the folder that holds scontrol")
        check_controller(settings)
    except GiveUp as error:
        log.error("%s", error)
        return 1
    log.info("The login works, both DAGs are ready, and the controller calls this program")
    return 0


def open_log(path: str) -> None:
    # Slurm discards our output, and starts us in its log folder.
    try:
        handler = logging.FileHandler(path, encoding="utf-8")
    except OSError as error:
        log.warning("Cannot write %s: %s", path, error.strerror)
        return
    handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(levelname)s %(message)s"))
    log.addHandler(handler)


def main(arguments: List[str]) -> int:
    # First of all: the file is in the controller's memory, and its next call reuses the path.
    resume_data = read_resume_file()
    conf: Dict[str, Any] = {"requested_at": datetime.now(timezone.utc).isoformat()}
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Slurm 22.05 starts us with SIGTERM blocked.
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    settings = ProgramSettings()
    if arguments[1:] == ["--check"]:
        return check(settings)
    role = role_of(arguments[0])
    if not role or len(arguments) != 2 or not re.fullmatch(r"\w[\w.,\[\]-]*", arguments[1], re.ASCII):
        log.error("%s", __doc__)
        return 2
    conf["nodes"] = arguments[1]
    if role == "resume" and resume_data is not None:
        conf["resume_data"] = resume_data
    try:
        try:
            settings.load()
        finally:
            open_log(settings["log_file"])
        hand_over(settings, role, conf)
    except Exception as error:
        cause = str(error) if isinstance(error, GiveUp) else f"the power program failed ({type(error).__name__})"
        log.error("Cannot %s %s: %s", role, arguments[1], cause)
        if role == "resume":
            fail_nodes(settings, arguments[1], cause)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv))
