"""The subcommands of `turret`. Each returns its exit status, and none writes to a run."""
