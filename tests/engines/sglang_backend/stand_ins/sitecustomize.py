"""Lets each of SGLang's processes import the packages that come only with compiled ops. Calling into one fails."""

import importlib.abc
import importlib.machinery
import sys
import types

ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class Missing(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *arguments, **keywords):
        raise NotImplementedError(f"{cls.__name__} has no stand-in")


class Empty(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(f"{self.__name__}.{name}", (), {})


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        # transformers, which looks for torchvision too, must not find it.
        if name.startswith(ABSENT) and "importlib.util" not in sys._getframe(2).f_globals["__name__"]:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Empty(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
