"""A real MinIO on loopback, with credentials of its own."""

import os
import secrets
import shutil
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from mlfleet.sandbox.environment import offline
from mlfleet.sandbox.processes import Child, end, wait_until
from mlfleet.sandbox.server import HOST, free_port

ROOT = Path(__file__).parents[2]
PROGRAM = shutil.which("minio", path=os.pathsep.join([str(ROOT / ".tools/minio/bin"), os.environ.get("PATH", "")]))
MISSING = "MinIO is not installed; run .ci/install-minio"


@contextmanager
def minio(folder, bucket):
    """Yield the environment that points an SDK at a new server with one empty bucket."""
    address, user, password = f"{HOST}:{free_port()}", secrets.token_hex(8), secrets.token_hex(16)
    settings = {"ROOT_USER": user, "ROOT_PASSWORD": password, "BROWSER": "off", "UPDATE": "off"}
    server = Child(
        [PROGRAM, "server", "--quiet", "--address", address, str(folder / "minio-data")],
        env={"HOME": str(folder), **{f"MINIO_{name}": value for name, value in settings.items()}},
        log=folder / "minio.log",
    )
    s3 = boto3.Session(user, password, region_name="us-east-1").client(
        "s3", endpoint_url=f"http://{address}", config=Config(retries={"total_max_attempts": 1})
    )

    def made_bucket():
        assert server.running, server.tail()
        try:
            return s3.create_bucket(Bucket=bucket)
        except (BotoCoreError, ClientError):
            return None

    try:
        wait_until(made_bucket, "MinIO to start", 120, 0.2)
        reach = {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password}
        yield offline(os.environ) | reach
    finally:
        end([server], grace=0)
