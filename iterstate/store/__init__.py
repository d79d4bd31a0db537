"""Values to bytes, and bytes to folders and buckets. It knows nothing of pipelines."""
