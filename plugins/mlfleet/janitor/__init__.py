"""End the jobs and free the tickets that no hook could reach."""

from typing import TYPE_CHECKING

from mlfleet.core.exports import on_first_use

if TYPE_CHECKING:
    from mlfleet.janitor.operator import JanitorOperator

__all__ = ["JanitorOperator"]

# So that the report and the file of places can be read without Airflow.
__getattr__ = on_first_use(__name__, "operator")
