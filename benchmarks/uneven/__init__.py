"""Speed on examples of uneven length. `python -m benchmarks.compare --workloads ragged text` runs it."""
