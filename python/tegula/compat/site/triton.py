"""Carries the alias into child processes: this folder is first on the path that they inherit."""

import importlib
import sys

import tegula.compat

del sys.modules[__name__]
tegula.compat.install()
importlib.import_module(__name__)
