"""A Llama that is larger than memory, and one that fits, against FSDP2."""
