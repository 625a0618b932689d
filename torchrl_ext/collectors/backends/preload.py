"""Imported by the forkserver alone, so that its children start at once and share these modules' memory."""

import gc
import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking whether CUDA is there must not break it for children

import torchrl_ext.collectors.backends.process
import torchrl_ext.collectors.tracing.trace

try:
    import torchrl_ext.collectors.envs.direct  # noqa: F401  (needs the gym extra)
finally:
    gc.freeze()  # a collection in a child would copy every page that holds an object
