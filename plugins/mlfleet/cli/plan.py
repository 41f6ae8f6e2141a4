"""``mlfleet plan``: show what a run of a matrix would start, and the most that it could cost. It creates nothing."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from mlfleet.cli import selection
from mlfleet.core import secrets
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.text import printable
from mlfleet.testjobs.matrix.model import Cell
from mlfleet.testjobs.model import PlannedTest, total
from mlfleet.testjobs.run.estimate import machines_of, most_jobs
from mlfleet.testjobs.run.plan import RunPlan, make_plan

Json = dict[str, Any]

_WRONG_REQUEST = 2
_PLANNER = Owner(deployment="local", dag_id="training_tests", task_id="plan", run_id="plan")
_SHOWN_IF_SET = ("needs", "distribution", "junit", "silence_timeout", "retries", "priority", "quarantine", "tags")
_MAPPINGS = ("hyperparameters", "environment", "secrets", "channels", "metrics", "config", "slurm")
_PURPOSES = {
    "first": "first",
    "retries": "to retry a failure",
    "confirmations": "to confirm a regression",
    "relaunches": "to replace lost jobs",
    "controls": "to find a cause",
    "search": "to search the builds",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 2 if a run would be refused for something in the files."
    selection.add_options(parser)
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        plan = make_plan(args.matrix, args.tests, _PLANNER, tags=args.tag, variables=selection.variables(args))
    except WrongRequest as error:
        print(f"mlfleet plan: {error}", file=sys.stderr)
        return _WRONG_REQUEST
    described = secrets.with_texts(_described(plan), secrets.hide)
    print(json.dumps(described, indent=1) if args.json else "\n".join(map(printable, _lines(described))))
    return 0


def _described(plan: RunPlan) -> Json:
    tests = [_test(plan, cell, planned) for cell, planned in zip(plan.picked, plan.tests, strict=True)]
    types = {name for test in tests for machines in test["machines"] for name in machines["types"]}
    return {
        "matrix": plan.origin,
        "variables": plan.matrix.shown_variables,
        "reshard": bool(plan.matrix.reshard),
        "tests": tests,
        **{key: total(test[key] for test in tests) for key in ("first_hours", "first_cost", "max_hours", "max_cost")},
        "max_jobs": sum(test["max_jobs"] for test in tests),
        "unpriced": sorted(types - plan.matrix.prices.keys()),
        "warnings": plan.sources.warnings,
    }


def _test(plan: RunPlan, cell: Cell, planned: PlannedTest) -> Json:
    machines, jobs = machines_of(cell, planned), most_jobs(planned.test, plan.matrix)
    hours, cost = sum(each.hours for each in machines), total(each.cost(plan.matrix.prices) for each in machines)
    count, source = sum(jobs.values()), plan.sources.find(cell.script, cell.source) if cell.script else None
    return cell.model_dump(mode="json", exclude={"axes", "exclude", "definition"}) | {
        "image": cell.image if cell.endpoint else planned.test.image,
        "source": source and str(source.folder),
        "source_files": source and len(source.listing.members),
        "channels": cell.inputs(plan.matrix.outputs.get("reshard.output")),
        "metrics": {name: each.model_dump(exclude_defaults=True) for name, each in cell.metrics.items()},
        "slurm": cell.slurm.model_dump() if cell.runs_on == "slurm" else None,
        "machines": [vars(each) for each in machines],
        "jobs": jobs,
        "max_jobs": count,
        "first_hours": hours,
        "first_cost": cost,
        "max_hours": hours * count,
        "max_cost": cost and cost * count,
    }


def _lines(plan: Json) -> Iterator[str]:
    yield plan["matrix"] + (f", with {_pairs(plan['variables'])}" if plan["variables"] else "")
    if plan["reshard"]:
        yield "A reshard runs first. What it costs is not counted here."
    for test in plan["tests"]:
        yield from ("", test["name"])
        yield from (f"  {label:<16} {text}" for label, text in _facts(test) if text)
    yield ""
    count = len(plan["tests"])
    yield f"{count} test{'s' * (count > 1)}. If every job runs until its timeout, the run takes:"
    yield f"  with one job for each test   {_amount(plan['first_hours'], plan['first_cost'])}"
    yield f"  at most, with every rerun    {_amount(plan['max_hours'], plan['max_cost'])}, in {plan['max_jobs']:,} jobs"
    if plan["unpriced"]:
        yield f"To see the cost, add {', '.join(plan['unpriced'])} to the matrix's prices."
    yield from plan["warnings"]


def _facts(test: Json) -> Iterator[tuple[str, object]]:
    job, *served = (f"{each['instances']} x {' or '.join(each['types'])}" for each in test["machines"])
    yield "owner", test["owner"]
    yield "image", test["image"]
    yield "machines", f"{job} on {test['runs_on']}, for up to {test['timeout']:,} s"
    if served:
        yield "endpoint", f"{served[0]}, serving {test['endpoint']['image']}"
    if files := test["source_files"]:
        yield "script", f"{test['script']}, sent with {test['source']} ({files:,} file{'s' * (files > 1)})"
    yield from ((key, ", ".join(test[key]) if key == "tags" else test[key]) for key in _SHOWN_IF_SET)
    yield from ((key, _pairs(test[key] or {})) for key in _MAPPINGS)
    jobs = ", ".join(f"{count} {_PURPOSES[purpose]}" for purpose, count in test["jobs"].items() if count)
    yield "one job", f"up to {_amount(test['first_hours'], test['first_cost'])}"
    yield "at most", f"{_amount(test['max_hours'], test['max_cost'])}, in {test['max_jobs']} jobs: {jobs}"


def _pairs(values: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"({_pairs(value)})"
        return shlex.quote(value) if isinstance(value, str) else json.dumps(value)

    return " ".join(name if value == {} else f"{name}={text(value)}" for name, value in values.items())


def _amount(hours: float, cost: float | None) -> str:
    return f"{hours:,.2f} instance-hours" + ("" if cost is None else f", which cost {cost:,.2f}")
