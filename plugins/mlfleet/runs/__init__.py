"""What any DAG of mlfleet's tasks may need, whichever systems it uses."""

from mlfleet.core.airflow.params import param
from mlfleet.core.airflow.run_check import CheckRunOperator

__all__ = ["CheckRunOperator", "param"]
