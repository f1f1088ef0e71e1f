"""The benchmarks behind `outrider bench`. `run.py` runs one suite: `speed.py`, `scaling.py` or `start.py`."""
