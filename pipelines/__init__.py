"""Cluster wiring around the library: Ray, MLflow and object storage."""
