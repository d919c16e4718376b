"""The timing harness behind `fastdecode bench` and benchmarks/."""
