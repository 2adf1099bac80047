"""Suppression of the warnings that torch emits while it traces, exports or loads a model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_torch_warnings() -> Iterator[None]:
    """Hide deprecation warnings on which users cannot act: JetPack's torch needs those APIs."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)
