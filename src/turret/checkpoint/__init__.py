"""The run directory, and the only code that writes it. Only `codec`, `frozen`, `tensors` and `weights` import torch."""
