"""`cuda_graphs=True`: replay an update from CUDA graphs, as long as that is known to match running it eagerly."""
