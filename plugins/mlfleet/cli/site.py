"""What ``doctor``, ``policy`` and ``verify`` share: reading a site's own files and connections from a shell."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from mlfleet.core.airflow import settings
from mlfleet.core.errors import WrongRequest
from mlfleet.core.registry.systems import LoadedFiles

_INCLUDE_VARIABLE = "AIRFLOW__MLFLEET__INCLUDE_FOLDER"


def add_include(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--include", type=Path, metavar="FOLDER", help="read this folder instead of Airflow's")


def enter(args: argparse.Namespace, *, prefers_own_folder: bool = False) -> None:
    """Call it before Airflow is imported, whose log lines would bury the command's own.

    :param prefers_own_folder: read ``./include`` if there is one, unless this shell names another folder.
    """
    os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "CRITICAL"
    if args.include:
        os.environ[_INCLUDE_VARIABLE] = str(args.include.absolute())
    elif prefers_own_folder and (own := Path("include").absolute()).is_dir():
        os.environ.setdefault(_INCLUDE_VARIABLE, str(own))


def load_files() -> LoadedFiles:
    """Return the models of the site's files, or refuse with what is wrong in them."""
    from mlfleet.doctor import airflow_setup, files
    from mlfleet.doctor.findings import Level

    checked = files.check_files(settings.include_folder(), airflow_setup.Records())
    if problems := [each for each in checked.findings if each.level is Level.PROBLEM]:
        raise WrongRequest("\n".join(f"{each.subject}: {each.message}" for each in problems))
    return checked.loaded
