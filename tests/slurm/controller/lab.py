"""The sandbox's private Slurm, with what only tests need: another release, slurmrestd and accounting."""

import getpass
import secrets
import shlex
import socket
import subprocess

import pytest

from mlfleet.sandbox.private_slurm import PROGRAMS, SYSTEM_PATH, PrivateSlurm, find, own_address, why_not
from mlfleet.sandbox.server import HOST, free_port

# The mounts are private to each command, and end with it.
_IN_ROOT = """#!/bin/sh
exec unshare --mount sh -ec '
  mount --rbind /dev "$0/dev"; mount --rbind /proc "$0/proc"; mount --rbind /sys "$0/sys"
  mkdir -p "$0$1"; mount --bind "$1" "$0$1"
  folder=$1; shift; exec chroot "$0" env PATH={path} SLURM_CONF="$folder/slurm.conf" "$@"' \\
  {root} {folder} {program} "$@"
"""


def require_slurm():
    if reason := why_not():
        pytest.skip(reason)


class Lab(PrivateSlurm):
    """``root`` is a folder that holds another Debian, whose Slurm is used instead of this machine's.

    ``accounting`` adds slurmdbd, on this machine's MariaDB.
    """

    def __init__(self, folder, nodes="lab-cpu-[0-3]", *, root=None, accounting=False, settings=(), cpus=1):
        self.root = root
        self._dbd_port = free_port() if accounting else None
        more = {"AuthAltTypes": "auth/jwt", "AuthAltParameters": f"jwt_key={folder}/jwt.key"} if root else {}
        if accounting:
            more |= {
                "AccountingStorageType": "accounting_storage/slurmdbd",
                "AccountingStorageHost": own_address(),
                "AccountingStoragePort": self._dbd_port,
                "AccountingStoragePass": f"{folder}/munge.sock",
            }
        super().__init__(folder, nodes, settings=more | dict(settings), cpus=cpus)
        self.write_key("jwt.key")

    def install_programs(self):
        for program in (*PROGRAMS, "slurmrestd", "slurmdbd", "sdiag", "sacctmgr"):
            if self.root:
                quoted = {"root": shlex.quote(str(self.root)), "folder": shlex.quote(str(self.folder))}
                (self.bin / program).write_text(_IN_ROOT.format(program=program, path=SYSTEM_PATH, **quoted))
                (self.bin / program).chmod(0o755)
            elif found := find(program):
                (self.bin / program).symlink_to(found)

    def start_controller(self):
        if self._dbd_port and "slurmdbd" not in self.daemons:
            self._start_accounting()
        super().start_controller()

    def start_rest(self):
        """Start slurmrestd, and return a connection to it."""
        port = free_port()
        plugins = "slurmctld,slurmdbd" if self._dbd_port else "slurmctld"
        options = ("-a", "rest_auth/jwt", "-s", plugins, "-u", "nobody", "-g", "nogroup", f"{HOST}:{port}")
        security = "disable_unshare_sysv,disable_unshare_files"
        self.start("slurmrestd", *options, SLURM_JWT="daemon", SLURMRESTD_SECURITY=security)
        self.wait_for_daemon("slurmrestd", lambda: _listens(HOST, port))
        login = {"login": getpass.getuser(), "password": self.run("scontrol", "token", "lifespan=3600").strip()}
        return {"conn_type": "slurm", "host": HOST, "port": port, **login, "extra": {"jobs_dir": str(self.jobs_dir)}}

    def submit(self, *options, script="true"):
        places = (f"--output={self.folder}/job-%j.out", f"--chdir={self.folder}")
        return int(self.run("sbatch", "--parsable", *places, *options, "--wrap", script))

    def _start_accounting(self):
        user, port, password = getpass.getuser(), free_port(), secrets.token_hex(8)
        common = ["--no-defaults", f"--user={user}", f"--datadir={self.folder}/mariadb"]
        subprocess.run([find("mariadb-install-db"), *common, "--skip-test-db"], check=True, capture_output=True)
        (grant := self.folder / "grant.sql").write_text(
            f"GRANT ALL ON *.* TO slurm@'{HOST}' IDENTIFIED BY '{password}';"
        )
        listen = [f"--bind-address={HOST}", f"--port={port}", f"--socket={self.folder}/db.sock", "--skip-name-resolve"]
        (self.bin / "mariadbd").symlink_to(find("mariadbd"))
        self.start("mariadbd", *common, *listen, f"--init-file={grant}")
        self.wait_for_daemon("mariadbd", lambda: _listens(HOST, port))
        values = {
            "AuthType": "auth/munge",
            "AuthInfo": f"socket={self.folder}/munge.sock",
            "DbdHost": "localhost",
            "DbdAddr": own_address(),
            "DbdPort": self._dbd_port,
            "CommunicationParameters": "NoInAddrAny",
            "SlurmUser": user,
            "PidFile": self.folder / "slurmdbd.pid",
            "LogFile": self.folder / "slurmdbd.log",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": HOST,
            "StoragePort": port,
            "StorageUser": "slurm",
            "StoragePass": password,
            **(
                {"AuthAltTypes": "auth/jwt", "AuthAltParameters": f"jwt_key={self.folder}/jwt.key"} if self.root else {}
            ),
        }
        (conf := self.folder / "slurmdbd.conf").touch(0o600)
        conf.write_text("".join(f"{key}={value}\n" for key, value in values.items()))
        self.start("slurmdbd", "-D")
        self.wait_for_daemon("slurmdbd", lambda: _listens(own_address(), self._dbd_port))


def _listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
