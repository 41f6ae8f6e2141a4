"""Training tests: a matrix file in, verdicts and a report out."""

from typing import TYPE_CHECKING

from mlfleet.core.exports import on_first_use

if TYPE_CHECKING:
    from mlfleet.testjobs.run.dag import suite_dag

__all__ = ["suite_dag"]

# So that the command line can read a matrix without Airflow.
__getattr__ = on_first_use(__name__, "run.dag")
