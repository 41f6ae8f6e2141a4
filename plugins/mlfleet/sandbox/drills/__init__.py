"""Disruptions played on a live Airflow, and judged from the side of the stand-ins."""
