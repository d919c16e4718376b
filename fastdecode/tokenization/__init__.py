"""Prompt encoding and incremental detokenization, shared by the command line and the server."""
