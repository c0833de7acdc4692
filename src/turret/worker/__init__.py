"""What every worker runs: the chief's commands, and the executor that makes one update after another."""
