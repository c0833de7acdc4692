"""Run directories on object storage, through fsspec."""
