"""The `paperdesk` command."""
