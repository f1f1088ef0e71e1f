"""Long runs on real Ray, outside CI: `make chaos` and `make soak`."""
