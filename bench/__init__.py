"""The benchmarks behind `outrider bench`. `run.py` runs one of the suites in `speed.py`, `scaling.py` and `start.py`."""
