"""What every manifest records of its run: the history for people, and the journal for replay."""
