"""With this folder on PYTHONPATH, every Python process gets the stand-in, Turret's workers too."""

import ctypes
import importlib

from tests.standin.build import library

ctypes.CDLL(library())  # before torch is imported, which asks once whether there is CUDA
importlib.import_module("tests.standin.cuda")
