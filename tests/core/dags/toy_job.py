from airflow.sdk import DAG

from tests.core.toy import ToyOperator

with DAG("toy_job"):
    ToyOperator(task_id="job", deferrable=True, poll_interval=0.2)
