"""Clients, rate limits and polling that the tasks of one process share."""
