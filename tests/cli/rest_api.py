"""The part of Airflow's REST API that ``mlfleet test`` uses. The live test runs the command against the real one."""

import re
from urllib.parse import unquote

from mlfleet.core import sealing
from mlfleet.core.clock import utcnow
from mlfleet.sandbox.server import Response, StandIn

PARAMS = ("tests", "matrix", "tags", "variables", "supersede", "record", "again", "upload", "time_limit")
FERNET_KEY = "the key of this Airflow"


class RestApi(StandIn):
    """A run ends at the first look, unless ``ends`` is unset; then it ends when it is marked."""

    def __init__(self):
        super().__init__()
        self.token = "first"
        self.dag = {"is_paused": False, "params": {name: {} for name in PARAMS}}
        self.dag["params"]["matrix"] = {"value": "suite.json"}
        self.dag["params"]["variables"] = {"schema": {sealing.KEY_IN_SCHEMA: sealing.public_key(FERNET_KEY)}}
        self.runs = {}
        self.xcom = {}
        self.ends = True

    def push(self, task_id, key, value, map_index=-1):
        self.xcom[task_id, key, map_index] = value, utcnow().isoformat()

    def connections(self):
        return {}

    def operation(self, request):
        return f"{request.method} {re.sub(r'.*/(token|details|dagRuns|xcomEntries).*', lambda m: m[1], request.path)}"

    def handle(self, request):
        if request.path == "/auth/token":
            known = request.json() == {"username": "ci", "password": "secret"}
            return Response.json({"access_token": self.token}, 201) if known else refusal(401, "Invalid credentials")
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return refusal(403, "Invalid JWT token")
        match request.method, [unquote(part) for part in request.path.split("/")[4:]]:
            case "GET", ["training_tests", "details"]:
                return Response.json(self.dag)
            case "POST", ["training_tests", "dagRuns"]:
                return self._start(request.json())
            case method, ["training_tests", "dagRuns", run_id] if run_id in self.runs:
                self.runs[run_id] |= request.json() if method == "PATCH" else {"state": "failed"} if self.ends else {}
                return Response.json(self.runs[run_id])
            case "POST", [*_, task_id, "xcomEntries"]:
                return self._create(task_id, request.json())
            case "GET", [*_, "~", "xcomEntries"]:
                return self._listing(request.query)
            case "GET", [*_, task_id, "xcomEntries", key]:
                if entry := self.xcom.get((task_id, key, int(request.query["map_index"]))):
                    return Response.json({"value": entry[0]})
        return refusal(404, "Not found")

    def _start(self, body):
        if body["dag_run_id"] in self.runs:
            return refusal(409, {"reason": "Unique constraint violation"})
        return Response.json(self.runs.setdefault(body["dag_run_id"], body | {"state": "queued"}))

    def _create(self, task_id, body):
        if (task_id, body["key"], -1) in self.xcom:
            return refusal(409, "It already exists")
        self.push(task_id, **body)
        return Response.json(body, 201)

    def _listing(self, query):
        entries = [
            {"task_id": task_id, "map_index": index, "timestamp": at}
            for (task_id, key, index), (_, at) in self.xcom.items()
            if key == query["xcom_key"]
        ]
        entries.sort(key=lambda entry: entry["timestamp"], reverse=True)
        page = entries[int(query["offset"]) :][: int(query["limit"])]
        return Response.json({"xcom_entries": page, "total_entries": len(entries)})


def refusal(status, detail):
    return Response.json({"detail": detail}, status)
