"""From stored inputs to stored results. A live desk, `replay` and `verify` all run `pipeline.Pipeline`."""
