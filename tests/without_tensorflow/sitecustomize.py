"""With this directory on PYTHONPATH, a process finds no TensorFlow, as if it were not installed."""

import importlib.machinery
import sys


class _Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "tensorflow" else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = _Finder
