"""The `Async` strategy: a parameter server, with a loop of its own."""
