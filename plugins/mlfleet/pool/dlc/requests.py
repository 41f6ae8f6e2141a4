"""Request tickets, which old requesters write. Our waiting tickets write one too, so that old tools see them."""

from __future__ import annotations

import json
import re
from datetime import datetime, timedelta

from mlfleet.pool.model import QueueEntry

REQUESTS = "request_tickets/"
#: The old requester's default and cap, in seconds.
TIMEOUT_LIMIT = 5000


def request_key(name: str) -> str:
    return f"{REQUESTS}{name}.json"


def requested_name(key: str) -> str:
    return key.rpartition("/")[2].removesuffix(".json")


def pool_of_image(image: str) -> str:
    """Return the pool of an old request, which names only its image. The first match wins, as it did there."""
    job_type = next((kind for kind in ("training", "inference") if kind in image), None)
    if job_type is None:
        raise ValueError("its ECR-URI has neither 'training' nor 'inference' in it")
    cpu_type = "ml.c5.4xlarge" if "tensorflow" in image else "ml.c5.9xlarge"
    return f"{'ml.g5.12xlarge' if 'gpu' in image else cpu_type}-{job_type}"


def parse_request(name: str, body: bytes, written_at: datetime) -> tuple[str, QueueEntry]:
    """Return an old request's pool and entry, or raise ``ValueError`` with what is wrong."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(request, dict) or not isinstance(request.get("ECR-URI"), str):
        raise ValueError("it has no ECR-URI")
    # Its TIMESTAMP is some host's local time with no zone, so the store's time is used.
    arrived_at = written_at.replace(microsecond=0)
    patience = timedelta(seconds=_whole_number({"TIMEOUT_LIMIT": TIMEOUT_LIMIT} | request, "TIMEOUT_LIMIT", 8))
    instances = _whole_number(request, "INSTANCES_NUM", 5)
    entry = QueueEntry(name=name, instances=instances, arrived_at=arrived_at, give_up_at=arrived_at + patience)
    return pool_of_image(request["ECR-URI"]), entry


def _whole_number(request: dict[str, object], field: str, digits: int) -> int:
    text = str(request.get(field)).strip().removesuffix(".0")
    if not re.fullmatch(rf"[0-9]{{1,{digits}}}", text) or not int(text):
        raise ValueError(f"its {field} is not a positive whole number of at most {digits} digits")
    return int(text)
