"""An SSH server on loopback that, like sshd, hands each command to a shell."""

import asyncio
import secrets
import threading

import asyncssh

from mlfleet.sandbox.server import HOST


class SshServer:
    def __init__(self, folder):
        self.folder = folder
        self.host_key = asyncssh.generate_private_key("ssh-ed25519")
        self.user_key = asyncssh.generate_private_key("ssh-ed25519")
        self.user = f"user-{secrets.token_hex(4)}"
        self.logins = []
        #: What the login shell runs before each command.
        self.profile = ""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._server = self._in_loop(self._listen())
        self.port = self._server.get_port()
        return self

    def __exit__(self, *_):
        self.stop_listening()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def connection(self, **extra):
        keys = {
            "private_key": self.user_key.export_private_key().decode(),
            "host_key": self.host_key.export_public_key().decode(),
            "look_for_keys": "false",
        }
        return {"conn_type": "ssh", "host": HOST, "port": self.port, "login": self.user, "extra": keys | extra}

    def hang_up(self):
        async def close_all():
            for login in self.logins:
                login.close()
                await login.wait_closed()

        self._in_loop(close_all())

    def stop_listening(self):
        self._loop.call_soon_threadsafe(self._server.close)
        self.hang_up()

    def _in_loop(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    async def _listen(self):
        return await asyncssh.listen(
            HOST,
            0,
            server_host_keys=[self.host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(self.user_key.export_public_key().decode()),
            process_factory=self._run,
            acceptor=self.logins.append,
            encoding=None,
            gss_host=None,
        )

    async def _run(self, process):
        pipe = asyncio.subprocess.PIPE
        shell = await asyncio.create_subprocess_shell(
            f"{self.profile}\n{process.command}",
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=self.folder,
            env={"PATH": "/usr/bin:/bin", "HOME": str(self.folder)},
        )
        output, errors = await shell.communicate(await process.stdin.read())
        process.stdout.write(output)
        process.stderr.write(errors)
        process.exit(shell.returncode)
