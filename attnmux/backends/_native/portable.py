"""What `cuda` and `ck` share: they are one source tree, which also has the kernels for serving."""

import functools

from attnmux.backends._interface import Kernels
from attnmux.backends._native.library import NativeBackend
from attnmux.backends._native.serving import Serving
from attnmux.problem import Feature, Problem


class Portable(NativeBackend):
    @functools.cached_property
    def serving(self) -> Serving:
        return Serving(self.name, self.built)

    def kernels(self, problem: Problem) -> Kernels:
        serving = self.serving
        if Feature.CACHE_WRITES in problem.features:
            return serving.writers
        if Feature.PAGED not in problem.features:
            offered = [*serving.dense_decodes] if problem.decoding else []
            offered += serving.split_forwards if problem.splitting else []
            return next((kernels for kernels in offered if kernels.takes(problem)), super().kernels(problem))
        is_decoded = problem.decoding or Feature.VLLM in problem.features  # only that kernel reads vLLM's layout
        return (serving.decode if is_decoded else serving.prefill).kernels(problem)
