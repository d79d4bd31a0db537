"""Going on after files have been added or removed. docs/format.md says what is stored for it."""
