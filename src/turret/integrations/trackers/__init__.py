"""Bring metrics to MLflow and to Weights & Biases. Nothing here imports torch."""
