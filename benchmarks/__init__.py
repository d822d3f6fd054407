"""Benchmarks, and the reference implementations that they and the tests compare against."""
