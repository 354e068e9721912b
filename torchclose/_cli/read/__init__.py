"""From paths to entries: what each file holds, read only when it is needed."""
