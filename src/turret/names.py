"""The names of a model's parts."""


def plain_name(name: str) -> str:
    """A module's or tensor's name without the level that `torch.compile` adds."""
    return ".".join(piece for piece in name.split(".") if piece != "_orig_mod") if "_orig_mod" in name else name
