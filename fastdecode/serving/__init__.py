"""The HTTP server, Ray, and offline generation over many prompts."""
