"""The Fleet page in Airflow's UI."""
