"""`stillroom status`: reads the state of a run or a sweep from its output. It writes nothing, and imports no torch."""
