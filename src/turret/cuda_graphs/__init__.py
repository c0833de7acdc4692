"""`cuda_graphs=True`: replay an update, as long as that is known to give what running it would."""
