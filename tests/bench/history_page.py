"""How long the Tests view takes to read a year of history, how much it keeps, and how long it then takes to answer."""

import os
import statistics
import sys
import time
import tracemalloc

from tests.bench._setup import go_offline, table

TESTS, NIGHTS = map(int, sys.argv[1:] or (500, 365))
REQUESTS = 20


class StoredHistory:
    """The records as S3 would hand them over, without the network."""

    def __init__(self, records):
        self.contents = [record.model_dump_json() for record in records]

    async def list_records(self, limit, *, recorded):
        from mlfleet.testjobs.history.store import ListedRecord

        return [ListedRecord(str(number), "") for number in range(len(self.contents) * recorded)]

    async def read_record(self, listed):
        from mlfleet.testjobs.history.records import RunRecord

        return RunRecord.model_validate_json(self.contents[int(listed.uri)])


def main():
    go_offline()
    os.environ["AIRFLOW__MLFLEET__DEPLOYMENT"] = "tests"
    from mlfleet.core.clients.shared import run_sync
    from mlfleet.ui.app import create_app
    from mlfleet.ui.cache import Cache, Feed
    from mlfleet.ui.suites.reader import SuiteReader
    from tests.ui.database import airflow_tables
    from tests.ui.nights import busy_year
    from tests.ui.site import served

    history = StoredHistory(busy_year(TESTS, NIGHTS))
    tracemalloc.start()
    suite = run_sync(SuiteReader(history).read())
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    reader, began = SuiteReader(history), time.perf_counter()
    run_sync(reader.read())
    stored = sum(map(len, history.contents))
    print(f"First read: {time.perf_counter() - began:.1f} s for {stored / 1e6:.0f} MB, kept in {kept / 1e6:.0f} MB\n")
    pages = {"As it opens": {}, "Every test unfolded": {"all": "tests"}, "One test": {"test": next(iter(suite.rows))}}
    rows = []
    app = create_app(Cache(list), Cache(lambda: [Feed("suites", "suite.yaml", reader.read)]))
    with airflow_tables(), served(app) as (client, _):
        for name, query in pages.items():
            client.get("/tests", params=query)  # Fills the cache, and compiles the template.
            seconds = []
            for _ in range(REQUESTS):
                began = time.perf_counter()
                reply = client.get("/tests", params=query).raise_for_status()
                seconds.append(time.perf_counter() - began)
            times = (f"{1000 * each:.0f} ms" for each in (statistics.median(seconds), max(seconds)))
            rows.append((name, reply.text.count("night="), f"{len(reply.content) // 1000} kB", *times))
    table((f"{TESTS} tests, {NIGHTS} nights", "Cells", "Size", "Median", "Slowest"), rows)


if __name__ == "__main__":
    main()
