"""Runs one rank of a test's script, and leaves a record of how that went.

This file is copied into the job, where mlfleet is not installed: it uses only the standard library of Python 3.6.
``mlfleet.testjobs.runner`` describes its settings, and ``console.py`` there reads what it prints.
"""

import os
import sys

# This file may lie among the user's, where a select.py or a json.py would hide the standard library's.
_SEARCH_PATH = list(sys.path)
if __name__ == "__main__":
    sys.path[:] = [each for each in sys.path if os.path.realpath(each) != os.path.dirname(os.path.realpath(__file__))]

import ctypes
import fcntl
import glob
import hashlib
import json
import re
import resource
import select
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from typing import Any, Dict, List, Optional, Set

Json = Dict[str, Any]

#: The hyperparameter that holds the settings on SageMaker. The toolkit makes no argument of a ``sagemaker_`` name.
SETTINGS = "sagemaker_mlfleet"
#: Goes before the name of a hyperparameter that must stay off the toolkit's command line.
SHIELDED = "sagemaker_mlfleet_"
#: What follows a rank's tag on the console: a line of the script's, more of the line before, or a record.
LINE, MORE, RECORD = ">", "+", "="
#: Ends each of those under mpirun, which cuts lines wherever its blocks end.
MPI_END = "<|"

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_STOPS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU)
#: Linux never splits a write to a pipe of up to 4,096 bytes, so no reader sees half of one, and no two ranks mix.
_ATOMIC_BYTES = 4096
_PIECE_BYTES = 4000
_NOT_INK = bytes(byte for byte in range(256) if not 0x20 < byte < 0x7F)
_F_SETPIPE_SZ, _PR_SET_CHILD_SUBREAPER = 1031, 36
_SILENCE_PORT = 7871


class NotStarted(Exception):
    """Says why the script cannot be started."""


def ink(text: bytes) -> int:
    """Count the characters that survive a log. Spaces are trimmed, a tab becomes #011, and mpirun's tags grow."""
    text = re.sub(rb"\[[0-9],[\w:,-]+\]<std", b"", text)
    return len(re.sub(rb"#0[0-3][0-7]", b"", text).translate(None, _NOT_INK))


def arguments(hyperparameters: Json) -> List[str]:
    """Return a script's arguments as SageMaker's toolkit spells them."""

    def spelled(value: Any) -> str:
        if isinstance(value, dict):
            return ",".join(f"{name}={inner}" for name, inner in sorted(value.items()))
        return "" if value is None else str(value)

    pairs = (("-" * min(len(name), 2) + name, spelled(value)) for name, value in sorted(hyperparameters.items()))
    return [part for pair in pairs for part in pair]


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _bytes(text: str) -> bytes:
    # Python 3.6 would encode as ASCII in a container that sets no locale.
    return text.encode("utf-8", "surrogateescape")


def _variable(name: str, default: str) -> Any:
    return json.loads(os.environ.get(name) or default)


def _read(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""


def _replace(path: str, text: str) -> None:
    draft = f"{path}.{os.getpid()}.new"
    with open(draft, "w", encoding="utf-8") as file:
        file.write(text)
    os.replace(draft, path)


def load_settings() -> Json:
    if sys.argv[1:2] == ["--mlfleet-settings"]:
        with open(sys.argv[2], encoding="utf-8") as file:
            return dict(json.load(file))
    framework = _variable("SM_FRAMEWORK_PARAMS", "{}")
    settings = dict(framework[SETTINGS])
    shielded = {name[len(SHIELDED) :]: value for name, value in framework.items() if name.startswith(SHIELDED)}
    settings["hyperparameters"] = {**_variable("SM_HPS", "{}"), **shielded}
    # The toolkit installs a folder that has a setup.py, and runs its script as a module.
    settings["as_module"] = os.path.exists("setup.py")
    if shielded:
        path = os.path.join(os.environ["SM_INPUT_CONFIG_DIR"], "hyperparameters.json")
        with suppress(OSError, ValueError):
            given = json.loads(_read(path))
            _replace(path, json.dumps({re.sub("^" + SHIELDED, "", name): text for name, text in given.items()}))
    return settings


def scrambled(content: bytes, key: str) -> bytes:
    """Encrypt or decrypt, with a key that is used once. Of the standard library, only SHAKE gives a key stream."""
    return bytes(a ^ b for a, b in zip(content, hashlib.shake_256(key.encode()).digest(len(content))))


def load_secrets(settings: Json) -> Dict[str, str]:
    path, key = settings.get("secrets"), settings.get("secrets_key")
    if not path:
        return {}
    try:
        with open(os.path.expandvars(path) if key else path, "rb") as file:
            return dict(json.loads((scrambled(file.read(), key) if key else file.read()).decode()))
    except (OSError, ValueError) as error:
        raise NotStarted(f"the script was not started, as its secrets cannot be read: {type(error).__name__}") from None


class Stars:
    """Takes secrets out of a stream, wherever it is cut. Like ``mlfleet.core.secrets``, it leaves short ones."""

    def __init__(self, secrets: Dict[str, str]) -> None:
        parts = {part for value in secrets.values() for part in (value.strip(), *map(str.strip, value.splitlines()))}
        spelled = {
            text for part in parts if len(part) >= 6 for text in (part, json.dumps(part)[1:-1], repr(part)[1:-1])
        }
        self._texts = sorted(map(_bytes, spelled), key=len, reverse=True)
        self._held = b""

    def hide(self, data: bytes) -> bytes:
        for text in self._texts:
            data = data.replace(text, b"***")
        return data

    def feed(self, data: bytes) -> bytes:
        """Return what can be shown so far. An end that may begin a secret is held back until more comes, or ``b""``."""
        shown = self.hide(self._held + data)
        begun = (
            at
            for text in self._texts
            for at in range(max(len(shown) - len(text) + 1, shown.rfind(b"\n") + 1), len(shown))
            if text.startswith(shown[at:])
        )
        cut = min(begun, default=len(shown)) if data else len(shown)
        self._held = shown[cut:]
        return shown[:cut]


def script_variables(settings: Json) -> Dict[bytes, bytes]:
    """Return the variables that the toolkit would have set, had it started the script itself."""
    script, values = settings["script"], settings.get("hyperparameters", {})
    framework = _variable("SM_FRAMEWORK_PARAMS", "{}")
    framework = {name: value for name, value in framework.items() if not name.startswith(SETTINGS)}
    facts = {"user_entry_point": script, "module_name": re.sub(r"\.py$", "", script)}
    summary = {"hyperparameters": values, "additional_framework_parameters": framework}
    named = {
        **facts,
        **{f"hp_{name}": value for name, value in values.items()},
        "hps": values,
        "user_args": arguments(values),
        "framework_params": framework,
        "training_env": {**_variable("SM_TRAINING_ENV", "{}"), **facts, **summary},
    }
    variables = {f"SM_{name.upper()}": _text(value) for name, value in named.items()}
    if settings.get("silence_timeout"):
        variables["PYTHONFAULTHANDLER"] = "1"  # Python then prints its stacks on SIGABRT.
    search_path = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    if os.getcwd() not in map(os.path.realpath, search_path):  # A script in a subfolder imports from the source's top.
        variables["PYTHONPATH"] = os.pathsep.join([os.getcwd(), *search_path])
    variables.update(settings.get("variables", {}))
    return {**os.environb, **{_bytes(name): _bytes(value) for name, value in variables.items()}}


def script_command(settings: Json) -> List[bytes]:
    script = settings["script"]
    if script.endswith(".py"):
        # With mpi4py's wrapper, which the toolkit uses, an exception in one rank aborts the others.
        wrapper = ["-m", "mpi4py"] if "mpi4py" in sys.modules else []
        target = ["-m", script[:-3].replace("/", ".")] if settings.get("as_module") else [script]
        command = [sys.executable, "-u", *wrapper, *target]
    else:
        with suppress(OSError):
            os.chmod(_bytes(script), os.stat(_bytes(script)).st_mode | 0o100)
        # Through a shell, which also runs a script that has no #! line.
        command = ["/bin/sh", "-c", 'exec "$0" "$@"', os.path.join(".", script)]
    return [_bytes(part) for part in command + arguments(settings.get("hyperparameters", {}))]


def unpack_model(settings: Json) -> None:
    """Unpack the channel's model.tar.gz beside itself, once for all the ranks that share it."""
    folder = {**os.environ, **settings.get("variables", {})}.get("SM_CHANNEL_MODEL", "")
    archive, done = os.path.join(folder, "model.tar.gz"), os.path.join(folder, ".unpacked")
    if not (settings.get("unpacks_model") and os.path.isfile(archive)):
        return
    try:
        with open(done, "a+") as marker:
            fcntl.lockf(marker, fcntl.LOCK_EX)
            if not os.path.getsize(done):
                subprocess.check_output(["tar", "-xzof", archive, "-C", folder], stderr=subprocess.STDOUT)  # noqa: S607
                marker.write("yes")
    except (OSError, subprocess.CalledProcessError) as error:
        said = getattr(error, "output", b"").decode(errors="replace")
        raise NotStarted(f"cannot unpack the model: {error}\n{said}".rstrip()) from None


def identify(settings: Json) -> Json:
    """Return the start of the record: which rank this is, and what launched it."""
    env, hosts = os.environ, _variable("SM_HOSTS", "[]")
    host = env.get("SM_CURRENT_HOST") or socket.gethostname()
    launcher: Optional[str] = None
    place: List[Any] = [hosts.index(host) if host in hosts else 0, len(hosts) or 1, 0]
    if "TORCHELASTIC_RUN_ID" in env:
        launcher, place = "torchrun", [env["RANK"], env["WORLD_SIZE"], env["LOCAL_RANK"]]
    elif "OMPI_COMM_WORLD_RANK" in env:
        launcher, place = "mpi", [env["OMPI_COMM_WORLD_" + name] for name in ("RANK", "SIZE", "LOCAL_RANK")]
        host = socket.gethostname()  # mpirun gives every rank the first host's SM_CURRENT_HOST.
    elif settings.get("distribution") == "mpi" and "SLURM_STEP_NUM_TASKS" in env:
        launcher, place = "mpi", [env["SLURM_" + name] for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID")]
    rank, ranks, local_rank = map(int, place)
    return {"rank": rank, "ranks": ranks, "local_rank": local_rank, "host": host, "launcher": launcher}


def installed() -> Json:
    """Return Python's packages and the GPU's driver. It reads only names and small files, which takes milliseconds."""
    packages: Dict[str, str] = {}
    for folder in reversed(_SEARCH_PATH):
        with suppress(OSError):
            names = map(re.compile(r"([^-]+)-([^-]+)(-.*)?\.(dist-info|egg-info|egg)").fullmatch, os.listdir(folder))
            packages.update((re.sub(r"[_.]+", "-", name[1]).lower(), name[2]) for name in names if name)
    packages["python"] = sys.version.split()[0]
    nvidia = re.search(r"NVRM.*?\s([0-9]+(?:\.[0-9]+)+)\s", _read("/proc/driver/nvidia/version"))
    amd = _read("/sys/module/amdgpu/version").strip()
    return {"packages": packages, "driver": f"nvidia {nvidia[1]}" if nvidia else amd and f"amdgpu {amd}"}


class Output:
    """Takes the script's output to the console, in whole and tagged lines, and to the rank's own file if it has one."""

    def __init__(self, rank: int, folder: Optional[str], under_mpirun: bool) -> None:
        self._end = (MPI_END + "\n" if under_mpirun else "\n").encode()
        self._tags = {kind: f"[rank{rank}]{kind} ".encode() for kind in (LINE, MORE, RECORD)}
        self._stem = folder and os.path.join(folder, str(rank))
        self._file = open(f"{self._stem}.log", "wb", buffering=0) if self._stem else None  # noqa: SIM115
        self._held, self._held_at, self._kind = b"", 0.0, LINE
        self.size = self.ink = 0
        self.recent = b""

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self.recent = (self.recent + data[-2000:])[-2000:]
        if self._file:
            with suppress(OSError):  # A full disk leaves the file shorter than the record says, which is noticed.
                self._file.write(data)
        if not self._held:
            self._held_at = time.monotonic()
        *lines, self._held = (self._held + data).split(b"\n")
        if lines:
            self._held_at = time.monotonic()
            tag, frames, self._kind = self._tags[LINE], self._frames(lines[0], self._kind), LINE
            for line in lines[1:]:
                if len(line) > _PIECE_BYTES:
                    frames += self._frames(line, LINE)
                else:
                    frames.append(tag + line + self._end)
            self.ink += self._send(frames)
        self.show_progress()

    def show_progress(self) -> None:
        """Send a line that is long or slow in coming, such as a progress bar, as far as it has come."""
        if len(self._held) > _PIECE_BYTES or (self._held and time.monotonic() > self._held_at + 1):
            cut = _cut(self._held, len(self._held))
            if cut:
                self.ink += self._send(self._frames(self._held[:cut], self._kind))
                self._held, self._kind = self._held[cut:], MORE
            self._held_at = time.monotonic()

    def finish(self) -> None:
        if self._held or self._kind == MORE:
            self.write(b"\n")
        if self._file:
            with suppress(OSError):
                self._file.close()  # On NFS, this sends the rest.

    def leave(self, record: Json) -> None:
        text = json.dumps(record, separators=(",", ":"))
        if self._stem:
            _replace(f"{self._stem}.json", text + "\n")
        else:
            self._send(self._frames(text.encode(), RECORD))

    def _frames(self, line: bytes, kind: str) -> List[bytes]:
        frames = []
        while len(line) > _PIECE_BYTES:
            cut = _cut(line, _PIECE_BYTES)
            frames.append(self._tags[kind] + line[:cut] + self._end)
            line, kind = line[cut:], MORE
        return [*frames, self._tags[kind] + line + self._end]

    def _send(self, frames: List[bytes]) -> int:
        data, start = b"".join(frames), 0
        while start < len(data):
            try:
                start += os.write(1, data[start : data.rfind(b"\n", start, start + _ATOMIC_BYTES) + 1])
            except BlockingIOError:
                select.select([], [1], [])
            except OSError:  # Nobody reads the console any more. The script need not die of that.
                break
        return 0 if self._file else ink(data) - len(frames) * ink(self._end)


def _cut(text: bytes, limit: int) -> int:
    """Return where to end a piece of a line: not after a space, which a log would trim, nor inside a character."""
    piece = text[:limit]
    if limit >= _PIECE_BYTES:  # Between words if it can be, since half a secret would not be hidden.
        piece = piece[: piece.rfind(b" ", limit // 2) + 1] or piece
    whole = re.sub(rb"[\xc0-\xff][\x80-\xbf]{0,2}\Z", b"", piece).rstrip()
    return len(whole) or (limit if limit >= _PIECE_BYTES else 0)


class Silence:
    """Tells when no rank of the job has printed for too long. In most jobs only the first rank prints at all.

    Ranks that share a folder rewrite one file in it when they print. SageMaker's hosts share none, so they ask each
    other. A host that does not answer may be printing, and then the job is left alone.
    """

    def __init__(self, settings: Json, host: str) -> None:
        self.limit = settings["silence_timeout"]
        self.pace = min(self.limit / 10, 1.0)
        folder = settings.get("folder")
        self._path = os.path.join(folder or os.environ["SM_OUTPUT_DIR"], "mlfleet-last-output")
        self._peers = [] if folder else [each for each in _variable("SM_HOSTS", "[]") if each != host]
        self._gone: Set[str] = set()
        self._note, self._untold = "", True
        self._heard_here = self._heard = self._next_look = time.monotonic()
        if self._peers:
            listener = socket.socket()
            # Each of the host's ranks listens, so that the host answers for as long as any of them runs.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            listener.bind((socket.gethostbyname(host), _SILENCE_PORT))
            listener.listen(128)
            threading.Thread(target=self._answer, args=(listener,), daemon=True).start()

    def broken(self) -> None:
        self._heard_here = self._heard = time.monotonic()
        self._untold = True

    def is_too_long(self) -> bool:
        now = time.monotonic()
        if now < self._next_look:
            return False
        self._next_look = now + self.pace
        self.tell()
        note = _read(self._path)
        if note != self._note:
            self._note, self._heard_here, self._heard = note, now, now
        for peer in self._peers:
            if now > self._heard + self.limit + self.pace:
                self._heard = max(self._heard, time.monotonic() - self._ask(peer))
        return bool(now > self._heard + self.limit + self.pace)

    def tell(self) -> None:
        if self._untold:
            self._note, self._untold = os.urandom(8).hex(), False
            with suppress(OSError), open(self._path, "w") as file:
                file.write(self._note)

    def _answer(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError), listener.accept()[0] as asker:
                asker.sendall(b"%f" % (time.monotonic() - self._heard_here))

    def _ask(self, peer: str) -> float:
        """Return for how many seconds a host has been silent."""
        try:
            with socket.create_connection((peer, _SILENCE_PORT), timeout=5) as connection:
                self._gone.discard(peer)
                return float(connection.recv(64))
        except ConnectionRefusedError:
            # Its ranks have ended, or not begun. They may have printed just now, but cannot have by the next look.
            seconds = float("inf") if peer in self._gone else 0.0
            self._gone.add(peer)
            return seconds
        except (OSError, ValueError):
            return 0.0


class Script:
    """The script's process, in a process group of its own: a signal to the runner's group then reaches it only once."""

    def __init__(self, settings: Json, output: Output, silence: Optional[Silence], stars: Stars) -> None:
        self._output, self._silence, self._stars = output, silence, stars
        self.status: Optional[int] = None
        self.ended_at = 0.0
        self.stopped = self.hung = False
        self._pid = 0
        self._early: List[int] = []
        with suppress(OSError, AttributeError):  # On Linux, a daemon that the script starts stays a descendant.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in _PASSED_ON:
            signal.signal(number, self._pass_on)
        # The guard leads the group, and kills it when its input closes: also when the runner dies of SIGKILL.
        self._guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=-1, preexec_fn=_become_guard)
        self._pipe, inlet = os.pipe()
        with suppress(OSError):
            fcntl.fcntl(inlet, _F_SETPIPE_SZ, 1 << 20)
        self._process = subprocess.Popen(
            script_command(settings),
            env=script_variables(settings),
            stdout=inlet,
            stderr=inlet,
            close_fds=False,  # MPI's launchers hand a rank its connection as an open file.
            preexec_fn=lambda: os.setpgid(0, self._guard.pid),
        )
        os.close(inlet)
        self._pid, self._open = self._process.pid, True
        for early in self._early:
            self._pass_on(early, None)

    def wait(self) -> None:
        while self.status is None:
            self._copy()
            if self._silence and self._silence.is_too_long() and self.status is None and not self.stopped:
                self._abort(self._silence)

    def end_leftovers(self) -> None:
        # A tee or a filter that the script started may still hold its last lines.
        give_up_at = time.monotonic() + 5
        while self._open and time.monotonic() < give_up_at and self._copy(0.5):
            pass
        # A job that is being stopped may have a checkpoint to write, in a process that its shell left behind.
        for number, seconds in ((signal.SIGTERM, 30 if self.stopped else 1), (signal.SIGKILL, 1)):
            self._signal_all(number)
            give_up_at = time.monotonic() + seconds
            while time.monotonic() < give_up_at and (self._open or self._descendants()):
                self._copy()

    def _pass_on(self, number: int, _: object) -> None:
        if not self._pid:
            self._early.append(number)
        elif self.status is None:
            self.stopped = self.stopped or number in _STOPS
            # Ctrl-C goes to a whole group.
            _kill(-self._guard.pid if number == signal.SIGINT else self._pid, number)

    def _copy(self, seconds: float = 0.1) -> bool:
        """Pass on what the script has printed, note whether it has ended, and say whether there was output."""
        data = b""
        if self._open and select.select([self._pipe], [], [], seconds)[0]:
            data = os.read(self._pipe, 1 << 20)
            self._open = bool(data)
        if data:
            self._output.write(self._stars.feed(data))
            if self._silence and not self.hung:
                self._silence.broken()
        else:
            self._output.show_progress()
        if len(data) < 1 << 14:
            time.sleep(0.02 if data else 0.005)  # Waking a reader for each line would slow a script that prints many.
        self._reap()
        return bool(data)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            for pid, how in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == self._pid:
                    self.status = -os.WTERMSIG(how) if os.WIFSIGNALED(how) else os.WEXITSTATUS(how)
                    self.ended_at = time.time()

    def _abort(self, silence: Silence) -> None:
        self.hung = True
        # Every rank is frozen before any dies. Otherwise the others would wake with a lost connection.
        self._signal_all(signal.SIGSTOP)
        time.sleep(3 * silence.pace + 0.5)
        # One at a time, so that their stacks do not mix, and the script's own last.
        for pid in reversed((self._descendants() or [self._pid])[:32]):
            with suppress(OSError, AttributeError):
                resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
            _kill(pid, signal.SIGABRT)
            _kill(pid, signal.SIGCONT)
            give_up_at = time.monotonic() + 2
            while (self._copy() or pid in self._descendants()) and time.monotonic() < give_up_at:
                pass
        self._signal_all(signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        for pid in self._descendants() if os.path.isdir("/proc/self") else [-self._guard.pid]:
            _kill(pid, number)

    def _descendants(self) -> List[int]:
        """Return those that are alive, parents first, without the guard."""
        children: Dict[int, List[int]] = {}
        for path in glob.glob("/proc/[0-9]*/stat"):
            fields = _read(path).rpartition(")")[2].split()
            if fields and fields[0] != "Z":
                children.setdefault(int(fields[1]), []).append(int(path.split("/")[2]))
        found = [os.getpid()]
        for pid in found:
            found.extend(children.get(pid, ()))
        return [pid for pid in found[1:] if pid != self._guard.pid]


def _become_guard() -> None:
    os.setpgid(0, 0)
    for number in _PASSED_ON:
        signal.signal(number, signal.SIG_IGN)


def _kill(pid: int, number: int) -> None:
    with suppress(OSError):
        os.kill(pid, number)


def _explain_to_sagemaker(rank: int, status: int, recent: bytes, stars: Stars) -> None:
    """Give the job its FailureReason, unless the script has. The toolkit would quote the record."""
    last_line = recent.strip().rpartition(b"\n")[2]
    with suppress(OSError, KeyError), open(os.path.join(os.environ["SM_OUTPUT_DIR"], "failure"), "xb") as file:
        file.write(b"rank %d ended with status %d: %s" % (rank, status, last_line))
    with suppress(OSError, KeyError), open(os.path.join(os.environ["SM_OUTPUT_DIR"], "failure"), "r+b") as own:
        reason = own.read()
        if stars.hide(reason) != reason:
            own.seek(0)
            own.truncate(own.write(stars.hide(reason)))


def main() -> int:
    settings = load_settings()
    record = identify(settings)
    output = Output(record["rank"], settings.get("folder"), "OMPI_COMM_WORLD_RANK" in os.environ)
    output.leave(record)
    not_launched = settings.get("distribution") not in (None, record["launcher"])
    try:
        if not_launched:  # Alone, each instance would train by itself, at full price, and might well pass.
            raise NotStarted(f"the script was not started, because {settings['distribution']} is not here")
        unpack_model(settings)
        secrets = load_secrets(settings)
    except NotStarted as why:
        output.write(_bytes(f"mlfleet: {why}\n"))
        output.leave({**record, "status": 1, "not_launched": not_launched, "size": output.size, "ink": output.ink})
        return 1
    silence = Silence(settings, record["host"]) if settings.get("silence_timeout") else None
    settings["variables"], stars = {**settings.get("variables", {}), **secrets}, Stars(secrets)
    script = Script(settings, output, silence, stars)
    script.wait()
    if silence and not script.hung:
        silence.tell()
    script.end_leftovers()
    output.write(stars.feed(b""))
    output.finish()
    record.update(status=script.status, ended_at=script.ended_at, stopped=script.stopped)
    record.update(silent_for=silence.limit if silence and script.hung else None, size=output.size, ink=output.ink)
    # A host's ranks have the same packages, and a list of them is long.
    output.leave({**record, **(installed() if record["local_rank"] == 0 else {})})
    if silence and script.hung:
        time.sleep(2 * silence.pace + 0.5)  # This exit ends the job, and other ranks may still be printing stacks.
    status = script.status or int(script.hung)
    if status and not script.stopped and not settings.get("folder"):
        _explain_to_sagemaker(record["rank"], status, output.recent, stars)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
