"""What mlfleet asks of the Airflow that it runs in."""
