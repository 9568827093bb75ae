"""Slow jobs and their fixed twins, to put each predicted gain beside a measured one."""

import os

# The jobs are forked from one process, so asking there whether there is a GPU must not open it.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", TREEPROF_STRICT="1")
