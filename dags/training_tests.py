"""The Airflow DAG that runs ``include/training_tests.yaml``, and one for each other matrix that has a ``schedule``."""

from mlfleet.testjobs import suite_dag

dag = suite_dag("training_tests", "training_tests.yaml", schedule="0 2 * * *", other_matrices=True)
