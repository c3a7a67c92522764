"""Planning a sweep, and running its jobs locally or on Dask."""
