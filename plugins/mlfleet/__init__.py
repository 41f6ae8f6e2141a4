"""Airflow operators for ML test jobs and elastic clusters. Import them from each system's package."""

__version__ = "0.1.0"
