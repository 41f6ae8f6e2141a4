import os
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from mlfleet.jenkins.pools import Pool
from mlfleet.jenkins.user_data import user_data
from mlfleet.sandbox.processes import wait_until
from tests.jenkins.world import gpu_pool
from tests.programs import program


@pytest.fixture
def controller_url(tmp_path):
    (jars := tmp_path / "controller" / "jnlpJars").mkdir(parents=True)
    (jars / "agent.jar").write_text("the agent")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=jars.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_values_stay_text_when_the_linux_script_runs(tmp_path):
    odd = "a'b\"c $(touch ran) `touch ran`; d"
    work_dir, programs = tmp_path / odd, tmp_path / "bin"
    programs.mkdir()
    for name in ("id", "curl", "chown", "setsid"):
        (programs / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >{name}.arguments\n')
        (programs / name).chmod(0o755)
    pool = Pool(**gpu_pool(work_dir=str(work_dir), setup="echo ready >setup.ran"))
    script = user_data(pool, url=f"http://127.0.0.1:9/{odd}/", name=odd, secret=f"{odd}%s", web_socket=True)
    path = f"{programs}{os.pathsep}{os.defpath}"
    subprocess.run(["bash"], input=f"{script}\nwait", text=True, cwd=tmp_path, env={"PATH": path}, check=True)
    assert (work_dir / ".secret").read_text() == f"{odd}%s"
    assert (work_dir / ".secret").stat().st_mode & 0o077 == 0
    started = (work_dir / "setsid.arguments").read_text().splitlines()
    assert started[started.index("-url") :][:6] == [
        "-url",
        f"http://127.0.0.1:9/{odd}/",
        "-name",
        odd,
        "-secret",
        "@.secret",
    ]
    assert [file.name for file in tmp_path.rglob("*ran")] == ["setup.ran"]


def test_values_cannot_end_a_string_or_the_script_on_windows():
    pool = Pool(**gpu_pool(os="windows", work_dir="C:\\it’s</powershell>"))
    script = user_data(pool, url="https://ci.example/", name="gpu-1", secret="a'$b", web_socket=False)
    assert script.count("</powershell>") == 1
    assert script.isascii()
    assert "-Value ('a' + [char]::ConvertFromUtf32(39) + '$b')" in script
    assert "-webSocket" not in script


@pytest.mark.parametrize("folder", ["jenkins", "it\u2019s 'a' $(New-Item ran); caf\u00e9", "agents [1]"])
def test_the_windows_script_starts_an_agent_under_powershell(tmp_path, controller_url, folder):
    work_dir, java = tmp_path / folder, tmp_path / "bin" / "java"
    java.parent.mkdir()
    java.write_text('#!/bin/sh\nprintf "%s\\n" "$@" >started.new && mv started.new started\n')
    java.chmod(0o755)
    pool = Pool(**gpu_pool(os="windows", work_dir=str(work_dir), setup="New-Item setup.ran"))
    script = user_data(pool, url=controller_url, name="gpu-1", secret="a'$b", web_socket=True)
    (path := tmp_path / "start.ps1").write_text(script.removeprefix("<powershell>").removesuffix("</powershell>\n"))
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    env = quiet | {"PATH": f"{java.parent}{os.pathsep}{os.defpath}", "HOME": str(tmp_path)}
    subprocess.run([program("pwsh"), "-NoProfile", "-File", path], cwd=tmp_path, env=env, check=True, timeout=120)
    wait_until((work_dir / "started").exists, "Java to start", 30)
    started = f"-jar agent.jar -url {controller_url} -name gpu-1 -secret @.secret -workDir . -webSocket"
    assert (work_dir / "started").read_text().splitlines() == started.split()
    assert [(work_dir / name).read_text() for name in (".secret", "agent.jar")] == ["a'$b", "the agent"]
    assert [file.name for file in tmp_path.rglob("*ran")] == ["setup.ran"]
