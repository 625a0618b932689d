"""Benchmarks: run each as `python -m benchmarks.NAME`, on an otherwise idle machine."""

import os

# One thread per process, for every contender. Set before torch loads, and inherited by workers.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ.setdefault("PYTHONWARNINGS", "ignore")
os.environ.setdefault("RL_LOGGING_LEVEL", "ERROR")
