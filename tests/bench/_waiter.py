"""One side of the waits benchmark: triggers in one event loop, in a process of their own.

It reads the triggers from a file, then answers each line on standard input with its figures so far.
"""

import asyncio
import gc
import importlib
import json
import logging
import sys
import time
from pathlib import Path

import psutil

NAP = 0.05


async def main(trigger_class, arguments):
    process, figures = psutil.Process(), {"stall": 0.0, "ended": 0}
    rss, cpu = process.memory_info().rss, time.process_time()

    async def watch_for_stalls():
        while True:
            began = time.monotonic()
            await asyncio.sleep(NAP)
            figures["stall"] = max(figures["stall"], time.monotonic() - began - NAP)

    async def wait(kwargs):
        try:
            await anext(trigger_class(**kwargs).run())
        finally:
            figures["ended"] += 1

    def answer():
        for _ in sys.stdin:
            grown = (process.memory_info().rss - rss) / 2**20
            print(json.dumps(figures | {"cpu": time.process_time() - cpu, "megabytes": grown}), flush=True)

    tasks = [asyncio.create_task(watch_for_stalls())]
    answering = asyncio.create_task(asyncio.to_thread(answer))
    for kwargs in arguments:
        tasks.append(asyncio.create_task(wait(kwargs)))
        await asyncio.sleep(0)  # As the triggerer does.
    await answering


if __name__ == "__main__":
    path, arguments = json.loads(Path(sys.argv[1]).read_text())
    for warmed in ("mlfleet.core.aws.client", "airflow.providers.amazon.aws.operators.sagemaker", "mlfleet.sagemaker"):
        importlib.import_module(warmed)
    module, _, name = path.rpartition(".")
    trigger_class = getattr(importlib.import_module(module), name)
    logging.disable()
    gc.collect()  # So that the collection which the imports have made due is charged to neither side.
    asyncio.run(main(trigger_class, arguments))
