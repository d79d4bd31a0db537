"""What users call: Pipeline, the functions that start one, Loader and Switch."""
