"""Faster ways to run a rule: row blocks on the CPU, token chunks, and GPU kernels."""
