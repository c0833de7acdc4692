"""Labelled images for the examples: scikit-learn's digits, or a folder of IDX files such as MNIST's."""

import gzip
import math
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

Split = tuple[Tensor, Tensor]  # float images (N, 1, H, W) in [0, 1], and int64 labels (N,)


def load(folder: str | None) -> tuple[Split, Split]:
    """Returns the training and test splits. Bad data ends the script with one line that names the file."""
    if folder is None:
        return digits()
    path = Path(folder).expanduser()
    if not path.is_dir():
        sys.exit(f"error: {path} is not a folder")
    train, test = read_split(path, "train"), read_split(path, "t10k")
    if train[0].shape[2:] != test[0].shape[2:]:
        sys.exit(f"error: the training and test images in {path} differ in size")
    return train, test


def digits() -> tuple[Split, Split]:
    """Handwritten digits of 8×8 pixels, always split the same way: 1,437 to train on and 360 to test."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        sys.exit("error: the digits come with scikit-learn: pip install scikit-learn")
    pixels, targets = load_digits(return_X_y=True)
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 1, 8, 8)[order] / 16
    labels = torch.tensor(targets, dtype=torch.int64)[order]
    return (images[360:], labels[360:]), (images[:360], labels[:360])


def read_split(folder: Path, prefix: str) -> Split:
    image_file = find(folder, f"{prefix}-images-idx3-ubyte")
    label_file = find(folder, f"{prefix}-labels-idx1-ubyte")
    images, labels = read_idx(image_file, dimensions=3), read_idx(label_file, dimensions=1)
    if len(images) != len(labels):
        sys.exit(f"error: {image_file} has {len(images)} images, but {label_file} has {len(labels)} labels")
    return images[:, None].float().div_(255), labels.long()


def find(folder: Path, name: str) -> Path:
    for stem in (name, name.replace("-idx", ".idx")):  # both spellings of MNIST's names are in circulation
        for path in (folder / stem, folder / f"{stem}.gz"):
            if path.is_file():
                return path
    sys.exit(f"error: {folder / name} is missing, with or without .gz")


def read_idx(path: Path, dimensions: int) -> Tensor:
    """Reads an IDX file of bytes: a magic number, a big-endian size per dimension, then the values."""
    try:
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):  # by content: browsers unpack a download and keep its name
            raw = gzip.decompress(raw)
    except EOFError:
        sys.exit(f"error: {path} is cut off: the compressed data ends early")
    except (gzip.BadGzipFile, zlib.error) as error:
        sys.exit(f"error: {path} is corrupt: {error}")
    except OSError as error:
        sys.exit(f"error: {path} cannot be read: {error.strerror}")

    header = 4 + 4 * dimensions
    if not bytes([0, 0, 8, dimensions]).startswith(raw[:4]):
        sys.exit(f"error: {path} is corrupt, or is not a {dimensions}-dimensional IDX file of bytes")
    if len(raw) < header:
        sys.exit(f"error: {path} is cut off inside its header")
    shape = struct.unpack(f">{dimensions}I", raw[4:header])
    promised, found = math.prod(shape), len(raw) - header
    if found != promised:
        fault = "cut off" if found < promised else "corrupt"
        sys.exit(f"error: {path} is {fault}: its header promises {promised:,} values, and it has {found:,}")
    if found == 0:
        sys.exit(f"error: {path} holds no examples")
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=header)).reshape(shape)
