"""Importing this takes two costs out of Triton's interpreter. Neither changes a result."""

from triton.runtime import interpreter

# It would redo every integer operation in 64 bits, for an assertion that only a debug build makes.
object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)

_launch, _patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
_patched = set()


def launch(self, *args, **kwargs):
    _patched.clear()
    return _launch(self, *args, **kwargs)


def patch_once(function):
    """It would patch the whole language again at every call of a device function."""
    if function.__module__ not in _patched:
        _patched.add(function.__module__)
        return _patch_language(function)


interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch_once
