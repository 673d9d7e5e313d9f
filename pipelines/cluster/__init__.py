"""Runs a job in a subprocess, on a temporary local Ray cluster, or through the Ray Jobs API."""
