"""What every other layer stands on: stages, recipes, the codec, draws, storage and errors."""
