"""Benchmarks: run each as `python -m benchmarks.NAME`, on an otherwise idle machine."""

import os

# All of these are set before the libraries load, and inherited by workers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"  # One thread a process, for every contender.
os.environ.setdefault("PYTHONWARNINGS", "ignore")
os.environ.setdefault("RL_LOGGING_LEVEL", "ERROR")
