"""Programs that tests start. From the folder above, `import torch` would find the tests."""
