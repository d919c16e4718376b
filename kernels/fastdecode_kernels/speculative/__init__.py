"""Drafting and acceptance on the device."""
