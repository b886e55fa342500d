"""Lets the back end load in a PyTorch that is too old for it, by standing in for the base class that it lacks."""

import importlib.util
import sys
import types

import torch

NAME = "torch.distributed._transport"
IS_REAL = NAME in sys.modules or importlib.util.find_spec(NAME) is not None


class Transport:
    def __init__(self, device=None):
        self.device = device and torch.device(device)

    def _check_device(self, device):
        if self.device and self.device.type != device.type:
            raise ValueError(f"expected a tensor on {self.device}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


if not IS_REAL:
    sys.modules[NAME] = types.ModuleType(NAME)
    sys.modules[NAME].Transport = Transport


def new_transport(*arguments, **options):
    """Through PyTorch's registry, where there is one."""
    if IS_REAL:
        return importlib.import_module(NAME).new_transport("weft", *arguments, **options)
    return importlib.import_module("weft.torch").WeftTransport(*arguments, **options)
