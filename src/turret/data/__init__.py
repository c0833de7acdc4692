"""Where batches come from, in what order, and how they are cut into towers."""
