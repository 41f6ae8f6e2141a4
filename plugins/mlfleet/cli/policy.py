"""``mlfleet policy``: print the least that Airflow's cloud identity must be allowed, for the project's own files."""

from __future__ import annotations

import argparse
import json
import sys

from mlfleet.cli import site
from mlfleet.core.airflow import settings
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest, prefixed


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cloud", choices=("aws", "gcp"), help="an IAM policy, or a custom role")
    site.add_include(parser)


def run(args: argparse.Namespace) -> int:
    site.enter(args)
    from mlfleet.doctor import airflow_setup, policy

    if not (grants := policy.grants(site.load_files(), args.cloud)):
        raise WrongRequest(f"No file in {settings.include_folder()} uses {args.cloud}, so there is nothing to allow")
    if args.cloud == "gcp":
        print(json.dumps(policy.custom_role(grants), indent=2))
        return 0
    if not (partition := policy.named_partition(grants)):
        airflow_setup.open_database()
        partition = run_sync(_partition_of_the_connection())
    print(text := json.dumps(policy.iam_policy(grants, partition), indent=2))
    for grant in grants:
        if grant.missing:
            print(grant.missing, file=sys.stderr)
    if len("".join(text.split())) > policy.MAX_POLICY_CHARACTERS:
        print("This is too long for one managed policy; share its statements out among several", file=sys.stderr)
    return 0


async def _partition_of_the_connection() -> str:
    with prefixed("No file names a role's ARN, so the partition has to come from a region. "):
        return str((await Aws().client("ec2")).meta.partition)
