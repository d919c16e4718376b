"""Structured output on llguidance: grammars, their compilation, and the token bitmasks of one sequence."""
