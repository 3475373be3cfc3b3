"""Workloads, data, tuning, reports and the command line. Needs the `bench` extra."""
