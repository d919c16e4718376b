"""Removes two overheads of Triton's interpreter, which are half of its time and do not affect a result."""

import dataclasses

from triton.runtime import interpreter


def remove_overheads():
    patch_language, run_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        """Triton patches its language again at each call of a device function, and restores it after the launch."""
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def run_unpatched_grid(*arguments, **options):
        patched_modules.clear()
        return run_grid(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_language_once, run_unpatched_grid
    # Each integer operation is repeated in int64 for an assertion, which only `debug` would evaluate.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
