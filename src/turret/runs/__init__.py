"""The run directory, and the only code that writes it. Only `codec`, `tensors` and `weights` import torch."""
