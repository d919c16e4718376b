"""Import checks for the `serve` and `ray` extras."""

import importlib
import sys

_FIRST_PYTHON_WITHOUT_RAY = (3, 15)  # as in the marker of the `ray` extra


def require_extra(extra: str, *module_names: str) -> None:
    """Imports the modules, or raises an `ImportError` that says how to install them."""
    try:
        for name in module_names:
            importlib.import_module(name)
    except ImportError as error:
        command = f'pip install ".[{extra}]"'
        if extra == "ray" and sys.version_info >= _FIRST_PYTHON_WITHOUT_RAY:
            version = f"{sys.version_info[0]}.{sys.version_info[1]}"
            message = (
                f"Ray has no build for Python {version}. Use Python 3.14, and run in fastdecode's clone: {command}"
            )
        else:
            message = f"{error}. To install it, run in fastdecode's clone: {command}"
        raise ImportError(message, name=error.name) from error
