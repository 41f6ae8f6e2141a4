"""The Jenkins autoscaler: a simulated day beside a model of the prior policy, and the cost of a round."""

import gc
import logging
import os
import statistics
import time

from mlfleet.sandbox.environment import connection_variables
from tests.bench._setup import go_offline, table

SEEDS = (1, 2, 3)


def compare_policies():
    from tests.jenkins.day import bursty_day, prior_round, run_every, run_on_demand

    rows = {
        "model of the prior policy, every 300 s": (lambda world: run_every(world, 300, prior_round), {}),
        "ours woken by the sensor, defaults (idle 600 s)": (run_on_demand, {}),
        "ours woken by the sensor, idle 120 s, age 10 s": (run_on_demand, {"idle_timeout": 120, "min_queue_age": 10}),
        "ours woken by the sensor, idle 60 s, age 0 s": (run_on_demand, {"idle_timeout": 60, "min_queue_age": 0}),
        "ours every 300 s, idle 0 s": (lambda world: run_every(world, 300), {"idle_timeout": 0}),
        "ours every 300 s, defaults": (lambda world: run_every(world, 300), {}),
        "model of the prior policy, every 60 s": (lambda world: run_every(world, 60, prior_round), {}),
        "ours every 60 s, idle 0 s": (lambda world: run_every(world, 60), {"idle_timeout": 0}),
    }
    lines = []
    for name, (run, settings) in rows.items():
        days = [vars(run(bursty_day(seed, **settings))) for seed in SEEDS]
        lines.append([name, *(round(statistics.mean(day[key] for day in days)) for key in days[0])])
    print(f"\nA simulated bursty day with plain labels, mean of seeds {SEEDS}. Idle minutes include booting.")
    table(["Policy", "Builds", "Unfinished", "Killed", "p95 wait (s)", "Agent-minutes", "Idle minutes"], lines)


def time_a_decision():
    from mlfleet.jenkins import labels
    from mlfleet.jenkins.logbook import Logbook
    from mlfleet.jenkins.model import FleetSnapshot, Instance, Node, QueueItem
    from mlfleet.jenkins.plan import plan_round
    from tests.jenkins.world import FLEET, START, World, gpu_pool

    config = World({f"p{n}": gpu_pool(labels=[f"l{n}", "linux"], max_agents=500) for n in range(10)}).config
    agents = [(f"p{n % 10}", f"p{n % 10}-{n}") for n in range(1000)]
    nodes = [Node(name, FLEET.signature("agent", pool, name), idle=n % 7 == 0) for n, (pool, name) in enumerate(agents)]
    instances = [Instance(f"i-{name}", name, pool) for pool, name in agents]
    whys = [f"Waiting for next available executor on ‘(l{n % 10}||x{n})&&linux’" for n in range(500)]
    queue = [QueueItem(f"build {n}", whys[n % 500], START - n) for n in range(10_000)]
    snapshot = FleetSnapshot(FLEET, "session", nodes, queue, instances, Logbook())
    times = []
    gc.collect()  # Otherwise the first run pays for collecting what importing Airflow left.
    for _ in range(15):
        labels.parse.cache_clear()
        began = time.process_time()
        plan = plan_round(config, snapshot, START)
        times.append(time.process_time() - began)
    assert plan.launches
    print(
        f"\nA decision over 10,000 items, 500 expressions and 1,000 nodes: median {statistics.median(times):.3f} s, "
        f"worst {max(times):.3f} s of CPU (target 0.1 s)"
    )


def count_reads():
    from mlfleet.jenkins import ScaleAgentsOperator
    from mlfleet.sandbox.aws import AwsStandIn
    from mlfleet.sandbox.jenkins import JenkinsStandIn
    from mlfleet.sandbox.simulator import Simulator

    pools = {"pools": {"gpu": {"labels": ["gpu"], "launch_template": "gpu", "max_agents": 5}}}
    with AwsStandIn() as aws, JenkinsStandIn() as jenkins, Simulator() as airflow:
        os.environ.update(connection_variables(aws.connections() | jenkins.connections()))
        airflow.task(lambda: ScaleAgentsOperator(task_id="scale", pools=pools)).run()
        print(f"\nA round that changes nothing reads Jenkins {jenkins.faults.count()} times (target 3 at most)")


def main():
    go_offline()
    logging.disable(logging.WARNING)
    time_a_decision()
    compare_policies()
    count_reads()


if __name__ == "__main__":
    main()
