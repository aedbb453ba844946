"""The read-only web dashboard and the HTML report."""
