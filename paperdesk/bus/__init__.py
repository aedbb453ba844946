"""The streams between processes: model jobs for workers, and the public `events` stream."""
