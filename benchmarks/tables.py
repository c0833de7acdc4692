"""Printing results as Markdown."""

import os
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    if len(cells) == 1:
        return
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"### {title}\n")
    for row in cells:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
    print(f"\n{note}\n" if note else "", flush=True)


def show_machine(device_type: str = "cpu") -> None:
    if device_type == "cuda":
        hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    else:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        hardware = f"{cores} cores of {next(names, platform.machine())}"
    print(f"{hardware}; torch {torch.__version__}, Python {platform.python_version()}\n", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def progress(message: str) -> None:
    """A line for whoever is waiting, kept out of the Markdown."""
    print(message, file=sys.stderr, flush=True)
