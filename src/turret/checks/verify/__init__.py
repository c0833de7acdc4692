"""Check that cutting a batch into towers leaves its gradient alone."""
