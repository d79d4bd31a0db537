"""Files of token ids, read in place."""
