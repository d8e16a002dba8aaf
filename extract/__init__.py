"""The e-graph as plain data, DAG extraction, and cost models."""
