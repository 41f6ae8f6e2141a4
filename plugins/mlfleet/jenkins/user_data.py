"""The script that turns a new instance into an agent. The image needs Java, and on Linux also curl.

The agent inherits the environment that ``setup`` leaves. But ``setup`` may also exit, or set any variable, so it
runs where it cannot end the script, and the agent's start holds its values as literals.
"""

from __future__ import annotations

import re
import shlex

from mlfleet.core.identity import fingerprint
from mlfleet.jenkins.pools import Pool


def user_data(pool: Pool, *, url: str, name: str, secret: str, tunnel: str | None = None) -> str:
    """Return the same text for the same agent every time: a client token demands it."""
    write = _windows if pool.os == "windows" else _linux
    # With -url, the agent never reads the tunnel from its node's settings.
    transport = ["-tunnel", tunnel if ":" in tunnel else f"{tunnel}:"] if tunnel else ["-webSocket"]
    return write(pool, url, name, secret, transport)


def with_lifetime(script: str, pool: Pool, minutes: int) -> str:
    """Have the machine power itself off after a time. It comes first, since any later line may fail."""
    first, _, rest = script.partition("\n")
    timer = f"shutdown.exe /s /f /t {minutes * 60}" if pool.os == "windows" else f"shutdown -h +{minutes}"
    return f"{first}\n{timer}\n{rest}"


def _linux(pool: Pool, url: str, name: str, secret: str, transport: list[str]) -> str:
    setup, root = pool.setup.replace("\r\n", "\n"), shlex.quote(pool.root)
    end = f"END_OF_SETUP_{fingerprint(setup, 8)}"
    arguments = shlex.join(["-url", url, "-name", name, "-secret", "@.secret", "-workDir", pool.root, *transport])
    return f"""#!/bin/bash
set -e
JENKINS_URL={shlex.quote(url)}
JENKINS_AGENT_NAME={shlex.quote(name)}
JENKINS_WORK_DIR={root}
mkdir -p -- "$JENKINS_WORK_DIR"
id jenkins >/dev/null 2>&1 || useradd --system --home-dir "$JENKINS_WORK_DIR" jenkins
rm -f -- "$JENKINS_WORK_DIR/.secret"
mlfleet_start_agent_once() {{
  set +x
  cd -- {root}
  [ ! -e .secret ] || return 0
  (umask 077; printf %s {shlex.quote(secret)} >.secret)
  until curl -fsSL -o agent.jar {shlex.quote(url + "jnlpJars/agent.jar")}; do sleep 5; done
  chown jenkins . .secret agent.jar
  setsid runuser -u jenkins -- java -jar agent.jar {arguments} </dev/null >agent.log 2>&1 &
}}
IFS= read -r -d '' mlfleet_setup <<'{end}' || true
{setup}
{end}
# The trap is for a setup that exits with 0. The last line is for one that also replaces the trap, or calls exec.
(
  trap '[ $? -ne 0 ] || mlfleet_start_agent_once' EXIT
  eval "$mlfleet_setup"
  mlfleet_start_agent_once
) </dev/null
mlfleet_start_agent_once
"""


def _windows(pool: Pool, url: str, name: str, secret: str, transport: list[str]) -> str:
    root = _powershell_text(pool.root)
    quoted_url = url.replace('"', "%22")
    arguments = f'-jar agent.jar -url "{quoted_url}" -name "{name}" -secret @.secret -workDir . {" ".join(transport)}'
    return f"""<powershell>
$ErrorActionPreference = 'Stop'
$JenkinsUrl = {_powershell_text(url)}
$JenkinsAgentName = {_powershell_text(name)}
$JenkinsWorkDir = {root}
[IO.Directory]::CreateDirectory($JenkinsWorkDir) | Out-Null
# In a file of its own, `exit` ends only the setup.
$SetupFile = Join-Path ([IO.Path]::GetTempPath()) "mlfleet-setup-$PID.ps1"
Set-Content -LiteralPath $SetupFile -Encoding UTF8 -Value {{
{pool.setup}
}}.ToString()
& $SetupFile
if (-not $?) {{ throw "The pool's setup failed" }}
Remove-Item -LiteralPath $SetupFile
Set-Location -LiteralPath {root}
Set-Content -LiteralPath .secret -NoNewline -Encoding Ascii -Value {_powershell_text(secret)}
while ($true) {{
  try {{
    Invoke-WebRequest -UseBasicParsing -Uri {_powershell_text(url + "jnlpJars/agent.jar")} -OutFile agent.jar
    break
  }}
  catch {{ Start-Sleep 5 }}
}}
Start-Process java -ArgumentList {_powershell_text(arguments)}
</powershell>
"""


def _powershell_text(text: str) -> str:
    # PowerShell also ends a string at a curly quote, and EC2 ends the script at a closing tag.
    spelt = re.sub(r"[^ -~]|[<'&]", lambda found: f"' + [char]::ConvertFromUtf32({ord(found[0])}) + '", text)
    return f"'{text}'" if spelt == text else f"('{spelt}')"
