"""Lets timm be imported where torchvision cannot, as beside torch's CPU build. timm's models use none of it."""

import importlib.machinery
import sys
from types import ModuleType

__path__ = []


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class _Finder:
    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("torchvision.") else None

    def create_module(self, spec):
        module = ModuleType(spec.name)
        module.__getattr__ = _attribute
        return module

    def exec_module(self, module):
        pass


def _attribute(name):
    return getattr(_Anything("torchvision", (), {}), name)


sys.meta_path.append(_Finder())
