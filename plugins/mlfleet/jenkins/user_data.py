"""The script that turns a new instance into an agent. The image needs Java, and on Linux also curl."""

from __future__ import annotations

import re
import shlex

from mlfleet.jenkins.pools import Pool


def user_data(pool: Pool, *, url: str, name: str, secret: str, web_socket: bool) -> str:
    """Return the same text for the same agent every time: a client token demands it."""
    write = _windows if pool.os == "windows" else _linux
    return write(pool, url, name, secret, " -webSocket" if web_socket else "")


def _linux(pool: Pool, url: str, name: str, secret: str, transport: str) -> str:
    setup = pool.setup.replace("\r\n", "\n")
    return f"""#!/bin/bash
set -e
JENKINS_URL={shlex.quote(url)}
JENKINS_AGENT_NAME={shlex.quote(name)}
JENKINS_WORK_DIR={shlex.quote(pool.root)}
mkdir -p -- "$JENKINS_WORK_DIR"
id jenkins >/dev/null 2>&1 || useradd --system --home-dir "$JENKINS_WORK_DIR" jenkins
{setup}
cd -- "$JENKINS_WORK_DIR"
set +x
(umask 077; printf %s {shlex.quote(secret)} >.secret)
until curl -fsS -o agent.jar "${{JENKINS_URL}}jnlpJars/agent.jar"; do sleep 5; done
chown jenkins . .secret agent.jar
setsid runuser -u jenkins -- java -jar agent.jar -url "$JENKINS_URL" -name "$JENKINS_AGENT_NAME" \\
  -secret @.secret -workDir "$JENKINS_WORK_DIR"{transport} </dev/null >agent.log 2>&1 &
"""


def _windows(pool: Pool, url: str, name: str, secret: str, transport: str) -> str:
    return f"""<powershell>
$ErrorActionPreference = 'Stop'
$JenkinsUrl = {_powershell_text(url)}
$JenkinsAgentName = {_powershell_text(name)}
$JenkinsWorkDir = {_powershell_text(pool.root)}
[IO.Directory]::CreateDirectory($JenkinsWorkDir) | Out-Null
{pool.setup}
Set-Location -LiteralPath $JenkinsWorkDir
Set-Content -LiteralPath .secret -NoNewline -Encoding Ascii -Value {_powershell_text(secret)}
while ($true) {{
  try {{ Invoke-WebRequest -UseBasicParsing -Uri ($JenkinsUrl + 'jnlpJars/agent.jar') -OutFile agent.jar; break }}
  catch {{ Start-Sleep 5 }}
}}
$JenkinsArguments = '-jar agent.jar -url "{{0}}" -name "{{1}}" -secret @.secret -workDir .{transport}'
Start-Process java -ArgumentList ($JenkinsArguments -f $JenkinsUrl.Replace('"', '%22'), $JenkinsAgentName)
</powershell>
"""


def _powershell_text(text: str) -> str:
    # PowerShell also ends a string at a curly quote, and EC2 ends the script at a closing tag.
    spelt = re.sub(r"[^ -~]|[<'&]", lambda found: f"' + [char]::ConvertFromUtf32({ord(found[0])}) + '", text)
    return f"'{text}'" if spelt == text else f"('{spelt}')"
